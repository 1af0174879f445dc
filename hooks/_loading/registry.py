"""Registers plugins with pluggy, and refuses every slip that pluggy would pass in silence."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import pluggy

from .. import specs
from .._values.errors import ConfigError, suggest
from .._values.options import parameters_of

HOOK_ARGUMENTS = {
    name: tuple(parameters_of(spec))
    for name, spec in vars(specs).items()
    if hasattr(spec, "trainhooks_spec") and inspect.isfunction(spec)
}
# A plugin that was written before the other hooks existed may use their names for members of its own.
_RESERVED = (
    *("on_run_start", "on_params", "on_epoch_start", "on_metrics", "on_iteration_end", "on_epoch_end"),
    *("on_checkpoint", "on_run_end", "read_dataset"),
)


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        """Older pluggy reads every attribute, and a property may open a connection."""
        member = inspect.getattr_static(plugin, name, None)
        if inspect.isdatadescriptor(member) or isinstance(member, functools.cached_property):
            return None
        return super().parse_hookimpl_opts(plugin, name)


def register(plugins: Mapping[str, object]) -> pluggy.PluginManager:
    manager = _Manager("trainhooks")
    manager.add_hookspecs(specs)
    listed = list(plugins.values())
    for index, name in enumerate(plugins):
        if listed[index] in listed[:index]:
            raise ConfigError(f"plugin {name!r} equals an earlier one, which pluggy refuses: remove one")
    # pluggy calls the last registered first.
    for name, plugin in reversed(list(plugins.items())):
        hooks_of(name, plugin, manager)
        try:
            manager.register(plugin, name)
        except (ValueError, pluggy.PluginValidationError) as error:
            raise ConfigError(f"plugin {name!r} cannot be registered: {error}") from error
    return manager


def arguments_of(function: Callable[..., object]) -> tuple[str, ...]:
    return tuple(parameters_of(function))


def hooks_of(name: str, plugin: object, manager: pluggy.PluginManager) -> list[str]:
    """The hooks that a plugin implements, each one checked."""
    if inspect.isclass(plugin):
        raise ConfigError(f"plugin {name!r} is a class, not an instance: write {plugin.__name__}()")
    found = []
    for attribute in dir(plugin):
        marks = manager.parse_hookimpl_opts(plugin, attribute)
        hook = (marks and marks.get("specname")) or attribute
        if marks is None:
            slip = _slip_without_mark(plugin, attribute)
        elif hook not in HOOK_ARGUMENTS:
            slip = None if marks.get("optionalhook") else _slip_in_name(hook)
        else:
            slip = _slip_in_implementation(getattr(plugin, attribute), hook, marks)
            found.append(hook)
        if slip:
            raise ConfigError(f"plugin {name!r}: {attribute} {slip}")
    saves, loads = (callable(getattr(plugin, method, None)) for method in ("state_dict", "load_state_dict"))
    if saves != loads:
        missing = "load_state_dict(state)" if saves else "state_dict()"
        raise ConfigError(f"plugin {name!r} has only half of what a resume needs: add {missing}")
    if not found and not saves:
        raise ConfigError(
            f"plugin {name!r} implements no hook: mark its methods with @trainhooks.hookimpl. "
            f"The hooks are: {', '.join(HOOK_ARGUMENTS)}."
        )
    return found


def _slip_in_name(name: str) -> str:
    if name in ("state_dict", "load_state_dict"):
        return "is called as it is: remove @hookimpl"
    in_our_words = name.replace("batch", "iteration").replace("step", "iteration")
    return f"is not a hook. {suggest(in_our_words, HOOK_ARGUMENTS)}"


def _slip_without_mark(plugin: object, attribute: str) -> str | None:
    if attribute not in _RESERVED and not attribute.startswith("on_"):
        return None
    member = inspect.getattr_static(plugin, attribute, None)
    is_method = inspect.isroutine(member)
    if attribute in _RESERVED:
        if is_method:
            return "would never be called: put @hookimpl above it"
        return "is the name of a hook, but this attribute is not a method marked @hookimpl: rename it"
    from difflib import get_close_matches

    nearest = get_close_matches(attribute, _RESERVED, n=1, cutoff=0.85)
    if is_method and nearest:
        return f"would never be called: name it {nearest[0]} and put @hookimpl above it, or rename it"
    return None


def _slip_in_implementation(
    function: Callable[..., object], hook: str, marks: Mapping[str, Any]
) -> str | None:
    offered = HOOK_ARGUMENTS[hook]
    if marks.get("hookwrapper"):
        return "uses hookwrapper=True: write wrapper=True"
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        return "would never be awaited: remove async"
    if inspect.isgeneratorfunction(function) != bool(marks.get("wrapper")):
        return "needs both @hookimpl(wrapper=True) and a yield, or neither"
    parameters = parameters_of(function)
    if inspect.ismethod(function):
        first = next(iter(parameters_of(function.__func__)), "")
        if first in offered:
            return f"would get the plugin itself as {first!r}: add self before it"
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            return f"would get nothing in {parameter}: name the arguments it needs, from {', '.join(offered)}"
        if name not in offered:
            return f"has no argument {name!r}. {suggest(name, offered)}"
        if parameter.kind is parameter.KEYWORD_ONLY:
            return f"would get nothing in the keyword-only argument {name!r}: remove the * before it"
    return None
