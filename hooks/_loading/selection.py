"""Decides which plugins are active, and under which names."""

from __future__ import annotations

import itertools
import os
import pkgutil
from collections.abc import Iterable, Mapping
from typing import Any

from .._values.errors import ConfigError, suggest
from .._values.logging import get_logger
from .command import find_command, merge_options
from .discovery import Installed

log = get_logger("trainhooks")


def activate(
    plugins: Iterable[object], options: Mapping[str, Mapping[str, Any]], *, environment: bool
) -> dict[str, Any]:
    """Instances by name, in calling order. A second instance of one class is `name-2`."""
    if isinstance(plugins, str | Mapping) or not isinstance(plugins, Iterable):
        raise ConfigError('plugins must be a list of instances and names, as in ["gc"]')
    if not isinstance(options, Mapping) or not all(isinstance(one, Mapping) for one in options.values()):
        raise ConfigError('options must be given by plugin name, as in {"gc": {"every": 2}}')
    listed = list(plugins)
    added = _names_in("TRAINHOOKS_PLUGINS") if environment else []
    disabled = _names_in("TRAINHOOKS_DISABLE") if environment else []
    command = find_command() if environment else None
    if command:
        settings = command.settings()
        # First, since it keeps the command from the processes that other plugins start.
        listed.insert(0, pkgutil.resolve_name("trainhooks.unedited._plugin:RunCommand")(command))
        added += settings["plugins"]
        options = merge_options(options, settings["options"])
    if not (listed or added or options):
        return {}
    installed = Installed()
    for name in options:
        if name not in installed.claims and name not in listed:
            raise ConfigError(
                f"[options.{name}] names no installed plugin. {suggest(name, installed.claims)}"
            )
    names = list(map(installed.name_of, listed))
    added = [name for name in dict.fromkeys(added) if name not in names]
    for name in disabled:
        if name not in installed.claims and name not in names + added:
            log.warning("TRAINHOOKS_DISABLE names no plugin", name=name, hint=suggest(name, names + added))
    active: dict[str, Any] = {}
    for name, item in zip(names + added, [*listed, *added], strict=True):
        if name in disabled:
            continue
        if name in active and (isinstance(item, str) or any(item is other for other in active.values())):
            raise ConfigError(f"plugin {name!r} is listed twice: remove one")
        numbered = (f"{name}-{number}" for number in itertools.count(2))
        key = next(key for key in itertools.chain([name], numbered) if key not in active)
        active[key] = installed.build(name, options.get(name, {})) if isinstance(item, str) else item
    return active


def _names_in(variable: str) -> list[str]:
    return [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]
