"""Registers plugins with pluggy, and refuses every slip that pluggy would pass in silence."""

from __future__ import annotations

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


def register(plugins: Mapping[str, object]) -> pluggy.PluginManager:
    manager = pluggy.PluginManager("trainhooks")
    manager.add_hookspecs(specs)
    # pluggy calls the last registered first.
    for name, plugin in reversed(list(plugins.items())):
        if manager.is_registered(plugin):
            raise ConfigError(f"plugin {name!r} equals another one, which pluggy refuses: remove one")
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
    saves = callable(getattr(plugin, "state_dict", None))
    if saves != callable(getattr(plugin, "load_state_dict", None)):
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
    from difflib import get_close_matches

    is_method = inspect.isroutine(inspect.getattr_static(plugin, attribute, None))
    if attribute in HOOK_ARGUMENTS:
        if is_method:
            return "would never be called: put @hookimpl above it, or rename it"
        return "is the name of a hook, but this attribute is not a method marked @hookimpl: rename it"
    nearest = (
        is_method and attribute.startswith("on_") and get_close_matches(attribute, HOOK_ARGUMENTS, 1, 0.85)
    )
    return (
        f"would never be called: name it {nearest[0]} and mark it @hookimpl, or rename it"
        if nearest
        else None
    )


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
    first = next(iter(parameters_of(function.__func__)), "") if inspect.ismethod(function) else ""
    if first in offered:
        return f"would get the plugin itself as {first!r}: add self before it"
    for name, parameter in parameters_of(function).items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            return f"would get nothing in {parameter}: name the arguments it needs, from {', '.join(offered)}"
        if name not in offered:
            return f"has no argument {name!r}. {suggest(name, offered)}"
        if parameter.kind is parameter.KEYWORD_ONLY:
            return f"would get nothing in the keyword-only argument {name!r}: remove the * before it"
    return None
