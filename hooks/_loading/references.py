"""Names a plugin so that another process can find it: by entry point, or as `module:Class`."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable

from .._values.errors import ConfigError, describe
from .discovery import Installed


def reference_to(plugin: object) -> str:
    if isinstance(plugin, str):
        return plugin
    if not isinstance(plugin, type):
        raise ConfigError(
            f"a relay builds its plugin in another process, so it takes the class and its options: "
            f"write Relay({type(plugin).__name__}, {{...}})"
        )
    if plugin.__module__ == "__main__" or "<locals>" in plugin.__qualname__:
        raise ConfigError(
            f"a relay's helper process cannot import {plugin.__name__}: "
            f"move it to the top level of a module other than the script"
        )
    return f"{plugin.__module__}:{plugin.__qualname__}"


def find_factory(reference: str) -> Callable[..., object]:
    if ":" not in reference:
        return Installed().factory(reference)
    try:
        factory: object = pkgutil.resolve_name(reference)
    except Exception as error:
        raise ConfigError(
            f"plugin {reference!r} cannot be imported ({describe(error)}): "
            f"check the name, or put its folder on PYTHONPATH"
        ) from error
    if not callable(factory):
        raise ConfigError(f"{reference!r} is not a class: name the plugin as module:Class")
    return factory
