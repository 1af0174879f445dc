"""Checks options that came as data (TOML, a command line) against a constructor's signature."""

from __future__ import annotations

import inspect
import os
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .._values.errors import ConfigError, suggest

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a decimal number",
    str: "text",
    list: "a list",
    dict: "a table",
}


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # Evaluating a lazy annotation fails if it names something imported only for type checkers.
        return inspect.signature(function, annotation_format=Format.STRING).parameters
    return inspect.signature(function).parameters


def options_of(factory: Callable[..., object]) -> dict[str, inspect.Parameter]:
    parameters = parameters_of(factory)
    return {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def data_types_of(factory: Callable[..., object], option: str) -> set[type] | None:
    """The kinds of data that an option admits, or `None` if that cannot be told."""
    parameter = options_of(factory).get(option)
    return _data_types(_resolve(parameter.annotation, factory)) if parameter else None


def check_options(owner: str, factory: Callable[..., object], options: Mapping[str, Any]) -> None:
    """Refuse an unknown option, a missing one, or one of the wrong type. Values stay out of the message."""
    known = options_of(factory)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters_of(factory).values())
    for name, value in options.items():
        if name not in known:
            if not takes_any:
                raise ConfigError(f"{owner} has no option {name!r}. {suggest(name, known)}")
            continue
        expected = data_types_of(factory, name)
        given = type(value)
        if (
            expected
            and given in _WORDS
            and given not in expected
            and not (given is int and float in expected)
        ):
            wanted = " or ".join(word for kind, word in _WORDS.items() if kind in expected)
            raise ConfigError(f"option {name!r} of {owner} must be {wanted}, not {_WORDS[given]}")
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in options:
            raise ConfigError(
                f"{owner} needs the option {name!r}: give it in a config file, or pass an instance"
            )


def _resolve(annotation: Any, factory: Callable[..., object]) -> Any:
    """One annotation at a time, since any other may name something imported only for type checkers."""
    if not isinstance(annotation, str):
        return annotation
    module = sys.modules.get(getattr(factory, "__module__", ""))
    holder = types.SimpleNamespace(__annotations__={"option": annotation})
    try:
        return typing.get_type_hints(holder, vars(module) if module else {})["option"]
    except Exception:
        return Any


def _data_types(annotation: Any) -> set[type] | None:
    """The kinds of data that an annotation admits, or `None` if that cannot be told."""
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        members = [_data_types(argument) for argument in arguments if argument is not type(None)]
        return None if None in members else {kind for member in members for kind in member or ()}
    if origin is typing.Literal:
        return {type(argument) for argument in arguments}
    if not isinstance(origin, type):
        return None
    if origin in _WORDS:
        return {origin}
    if issubclass(origin, os.PathLike):
        return {str}
    if issubclass(origin, Mapping):
        return {dict}
    return {list} if issubclass(origin, Collection) or origin.__name__ == "Iterable" else None
