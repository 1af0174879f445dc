"""Reads the config file and the environment."""

from __future__ import annotations

import io
import os
from typing import Any

from .._values.errors import ConfigError, suggest

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
_SETTINGS = (
    "version",
    "plugins",
    "options",
    "params",
    "log_every",
    "sync_every",
    "strict",
    "name",
    "average_metrics",
)


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arguments of `Hooks` that a TOML file gives."""
    document = _parse(path)
    tools = document.get("tool")
    if isinstance(tools, dict) and "trainhooks" in tools:
        document = _table(tools["trainhooks"], "tool.trainhooks")
    elif tools is not None or os.path.basename(path) == "pyproject.toml":
        raise ConfigError("there is no [tool.trainhooks] table: add one")
    version = document.pop("version", FORMAT_VERSION)
    if version != FORMAT_VERSION or isinstance(version, bool):
        raise ConfigError(
            f"'version' is {version!r}, but this trainhooks reads config version {FORMAT_VERSION}: "
            f"correct it, or upgrade trainhooks"
        )
    names = document.get("plugins", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ConfigError(
            "'plugins' must be a list of names, like plugins = [\"gc\"]; options go in [options.gc]"
        )
    for key in document:
        if key not in _SETTINGS:
            hint = f"Write [options.{key}] instead." if key in names else suggest(key, _SETTINGS)
            raise ConfigError(f"unknown key {key!r}. {hint}")
    options = _table(document.pop("options", {}), "options")
    # Options may wait in the file for a plugin that only TRAINHOOKS_PLUGINS turns on.
    return {
        **document,
        "params": _table(document.get("params", {}), "params"),
        "plugins": names,
        "options": {name: _table(table, f"options.{name}") for name, table in options.items()},
    }


def _table(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{key!r} must be a table: write [{key}] above its keys")
    return value


def _parse(path: str | os.PathLike[str]) -> dict[str, Any]:
    import json
    import tomllib

    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read ({error.strerror}): check the path") from error
    if len(raw) > MAX_BYTES:
        raise ConfigError("it is larger than 1 MiB, the limit for a config file: check the path")
    try:
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} is not UTF-8: save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"it is not valid TOML: {error}") from None
    except RecursionError:
        raise ConfigError("it is nested too deeply: flatten it") from None
