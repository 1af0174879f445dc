"""Finds installed plugins by entry point, and builds the ones that are named."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .._values.errors import ConfigError, describe, suggest
from .._values.options import check_options

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "trainhooks.plugins"
# Taken at import: if Python was found by a relative PATH entry, a later chdir would lose it.
PYTHON = sys.executable and os.path.abspath(sys.executable)


def require_extra(extra: str, *modules: str, package: str = "trainhooks") -> None:
    """Raise a `ConfigError` with the install command, unless all `modules` are there. Imports nothing."""
    from importlib.util import find_spec

    missing = [module for module in modules if module not in sys.modules and find_spec(module) is None]
    if missing:
        raise ConfigError(
            f"{', '.join(missing)} {'is' if len(missing) == 1 else 'are'} not installed. "
            f"Install the {extra!r} extra: "
            f'pip install "{package}[{extra}]" (in a checkout of {package}: pip install ".[{extra}]")'
        ) from MissingExtra(extra)


class MissingExtra(ImportError):
    """The cause of an error from `require_extra`; its text is the extra's name."""


class Installed:
    """The plugins that installed packages offer. Nothing is imported until one is asked for by name."""

    def __init__(self) -> None:
        from importlib.metadata import entry_points

        self.claims: dict[str, list[EntryPoint]] = {}
        for entry in entry_points(group=GROUP):
            self.claims.setdefault(entry.name, []).append(entry)

    def factory(self, name: str) -> Callable[..., object]:
        if name not in self.claims:
            raise ConfigError(f"no installed plugin is named {name!r}. {suggest(name, self.claims)}")
        claims = self.claims[name]
        if len(claims) > 1:
            raise ConfigError(
                f"the plugin name {name!r} is claimed by {' and '.join(sorted(map(_origin, claims)))}. "
                f"Uninstall one, or pass an instance instead of the name."
            )
        return load(claims[0])

    def build(self, name: str, options: Mapping[str, Any]) -> object:
        factory = self.factory(name)
        arguments = check_options(f"plugin {name!r}", factory, options)
        try:
            return factory(**arguments)
        except ConfigError as error:
            if name in str(error).lower():
                raise
            raise ConfigError(f"plugin {name!r}: {error}") from error.__cause__

    def name_of(self, plugin: object) -> str:
        """The entry-point name of a plugin's class or its nearest base, or else the class's own name."""
        if isinstance(plugin, str | type):
            return getattr(plugin, "__name__", str(plugin))
        for cls in type(plugin).__mro__:
            for entry in itertools.chain(*self.claims.values()):
                # Only among the modules that are loaded, so that asking imports nothing.
                if getattr(sys.modules.get(entry.module), "__dict__", {}).get(entry.attr) is cls:
                    return entry.name
        return plugin.__name__ if inspect.ismodule(plugin) else type(plugin).__name__


def load(entry: EntryPoint) -> Callable[..., object]:
    """Import what an entry point names, as something to call for a plugin."""
    try:
        target: object = entry.load()
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"plugin {entry.name!r} from {_origin(entry)} cannot be imported ({describe(error)}). "
            f"Reinstall that package, or leave the plugin out."
        ) from error
    return target if callable(target) else lambda: target


def _origin(entry: EntryPoint) -> str:
    package = f"{entry.dist.name} {entry.dist.version}" if entry.dist else "an unknown package"
    return f"{package} ({entry.value})"
