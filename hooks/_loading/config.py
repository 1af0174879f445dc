"""Reads the config file and the environment."""

from __future__ import annotations

import io
import os
from typing import Any

from .._values.errors import ConfigError, suggest

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
_SETTINGS = (
    *("plugins", "options", "attach", "params", "name", "strict"),
    *("log_every", "sync_every", "average_metrics", "exact_resume"),
)


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arguments of `Hooks` that a TOML file gives."""
    return {key: value for key, value in read_settings(path).items() if key != "attach"}


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Those, and under `attach` what `trainhooks run` gives to each adapter."""
    document = _parse(path)
    if "tool" in document or os.path.basename(path) == "pyproject.toml":
        document = _table(document.get("tool", {}), "tool").get("trainhooks")
        if not isinstance(document, dict):
            raise ConfigError("there is no [tool.trainhooks] table: add one")
    settings = {"plugins": [], "params": {}, "options": {}, "attach": {}, **upgrade(document)}
    names = settings["plugins"]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError(
            "'plugins' must be a list of names, like plugins = [\"gc\"]; options go in [options.gc]"
        )
    for key in settings:
        if key not in _SETTINGS:
            hint = f"Write [options.{key}] instead." if key in names else suggest(key, _SETTINGS)
            raise ConfigError(f"unknown key {key!r}. {hint}")
    _table(settings["params"], "params")
    for key in ("options", "attach"):
        for name, table in _table(settings[key], key).items():
            _table(table, f"{key}.{name}")
    return settings


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """A file of any released version as today's, without its `version`."""
    version = document.get("version", FORMAT_VERSION)
    if version != FORMAT_VERSION or isinstance(version, bool):
        raise ConfigError(
            f"'version' is {version!r}, but this trainhooks reads config version {FORMAT_VERSION}: "
            f"correct it, or upgrade trainhooks"
        )
    return {key: value for key, value in document.items() if key != "version"}


def _table(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{key!r} must be a table: write [{key}] above its keys")
    return value


def _parse(path: str | os.PathLike[str]) -> Any:
    import json
    import tomllib

    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ConfigError("it is larger than 1 MiB, the limit for a config file: check the path")
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read())
    except OSError as error:
        raise ConfigError(f"cannot be read ({error.strerror}): check the path") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8: save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"it is not valid TOML: {error}") from None
    except RecursionError:
        raise ConfigError("it is nested too deeply: flatten it") from None
