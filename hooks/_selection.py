"""Decides which plugins are active, and under which names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ._discovery import Installed
from ._errors import ConfigError, suggest
from ._logging import get_logger

log = get_logger("trainhooks")


class Configured(list[object]):
    """Plugins, with the options that a config file holds for them."""

    def __init__(self, names: list[object], options: dict[str, dict[str, Any]]) -> None:
        super().__init__(names)
        self.options = options


class Exactly(list[object]):
    """Plugins that the environment neither adds to nor takes from."""

    def __init__(self, plugins: Iterable[object]) -> None:
        super().__init__(_as_list(plugins))


def activate(plugins: Iterable[object]) -> dict[str, Any]:
    """Instances by name, in calling order. A second instance of one class is `name-2`."""
    options = plugins.options if isinstance(plugins, Configured) else {}
    environment = not isinstance(plugins, Exactly)
    listed = _as_list(plugins)
    added = _names_in("TRAINHOOKS_PLUGINS") if environment else []
    disabled = _names_in("TRAINHOOKS_DISABLE") if environment else []
    if not (listed or added or options):
        return {}
    installed = Installed()
    for name in options:
        if name not in installed.claims and name not in listed:
            raise ConfigError(
                f"[options.{name}] names no installed plugin. {suggest(name, installed.claims)}"
            )
    names = [_name_of(item, installed) for item in listed]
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
        key, copies = name, 1
        while key in active:
            copies += 1
            key = f"{name}-{copies}"
        active[key] = installed.build(name, options.get(name, {})) if isinstance(item, str) else item
    return active


def _as_list(plugins: Iterable[object]) -> list[object]:
    if isinstance(plugins, str | Mapping) or not isinstance(plugins, Iterable):
        raise ConfigError('plugins must be a list of instances and names, as in ["gc"]')
    return list(plugins)


def _names_in(variable: str) -> list[str]:
    return [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]


def _name_of(item: object, installed: Installed) -> str:
    if isinstance(item, str):
        return item
    return item.__name__ if isinstance(item, type) else installed.name_of(item)
