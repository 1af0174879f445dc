"""Checks arguments against their annotations, whether they come from code or as data."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Number, Real
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

from .errors import ConfigError, suggest
from .secrets import is_secret_name, redact

_Target = TypeVar("_Target", bound=Callable[..., Any])
_LONGEST_QUOTE = 24  # longer text may be a key that was put in the wrong place


class Rule(NamedTuple):
    """Narrows a type inside `Annotated`. `words` finish the sentence "it must be ...".

    `test` sees only values of the right type.
    """

    test: Callable[[Any], object]
    words: str


Count = Annotated[int, Rule(lambda number: number >= 1, "a whole number of 1 or more")]
Whole = Annotated[int, Rule(lambda number: number >= 0, "a whole number of 0 or more")]
Positive = Annotated[float, Rule(lambda number: number > 0, "a number above 0")]
NonNegative = Annotated[float, Rule(lambda number: number >= 0, "a number of 0 or more")]
Fraction = Annotated[float, Rule(lambda number: 0 <= number <= 1, "a number from 0 to 1")]
Text = Annotated[str, Rule(bool, "text that is not empty")]

_ANYTHING = Rule(lambda value: True, "anything")
_PLAIN = {
    type(None): Rule(lambda value: value is None, "None"),
    bool: Rule(lambda value: isinstance(value, bool), "true or false"),
    int: Rule(lambda value: isinstance(value, Integral) and not isinstance(value, bool), "a whole number"),
    float: Rule(lambda value: isinstance(value, Real) and not isinstance(value, bool), "a number"),
    str: Rule(lambda value: isinstance(value, str), "text"),
    os.PathLike: Rule(lambda value: isinstance(value, str | os.PathLike), "a path"),
    Callable: Rule(callable, "a function"),
}


def checked(target: _Target) -> _Target:
    """Have a function, a method or a class refuse arguments that do not fit their annotations.

    It knows numbers, text, paths, functions, `None`, `Literal`, unions, lists and mappings of these, and
    `Annotated` with a `Rule`. Any other annotation lets every value pass. The error is a `ConfigError`.
    """
    function = vars(target)["__init__"] if isinstance(target, type) else target

    @functools.wraps(function)
    def check_and_call(*args: Any, **kwargs: Any) -> Any:
        is_constructor = function.__name__ == "__init__"
        owner = type(args[0]).__name__ if is_constructor else function.__name__
        positional = [p.name for p in parameters_of(function).values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        by_position = dict(zip(positional, args, strict=False))
        fitted = check_options(owner, target, {**by_position, **kwargs})
        return function(
            *(fitted[name] for name in by_position),
            *args[len(by_position) :],
            **{name: fitted[name] for name in kwargs},
        )

    if not isinstance(target, type):
        return cast(_Target, check_and_call)
    target.__init__ = check_and_call  # type: ignore[misc]
    return target


def check_options(owner: str, factory: Callable[..., object], options: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse options that do not fit `factory`. Returns them, with NumPy's numbers as Python's."""
    known = options_of(factory)
    parameters = parameters_of(factory)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    fitted = {}
    for name, given in options.items():
        value = given.item() if isinstance(given, Number) and hasattr(given, "item") else given
        if name not in (*parameters, "self") and not takes_any:
            raise ConfigError(f"{owner} has no option {name!r}. {suggest(name, known)}")
        rule = rule_for(factory, name)
        if name in known and value is not known[name].default and not rule.test(value):
            raise ConfigError(f"{owner}: {name!r} must be {rule.words}, not {_quote(name, value)}")
        fitted[name] = value
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in options:
            raise ConfigError(f"{owner} needs the option {name!r}")
    return fitted


def option_from_text(factory: Callable[..., object], name: str, text: str) -> Any:
    """What a command line's `name=text` means: JSON if the option takes that, or else the text itself."""
    import json

    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    fits = rule_for(factory, name).test
    return text if value is not None and fits(text) and not fits(value) else value


def parameters_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # Evaluating a lazy annotation fails if it names something imported only for type checkers.
        return inspect.signature(function, annotation_format=Format.STRING).parameters
    return inspect.signature(function).parameters


def options_of(factory: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """The arguments that can be given by name."""
    return {
        name: parameter
        for name, parameter in parameters_of(factory).items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and name != "self"
    }


def rule_for(factory: Callable[..., object], option: str) -> Rule:
    """One annotation at a time, since any other may name something imported only for type checkers."""
    names: dict[str, Any] = {}
    for definer in reversed(getattr(factory, "__mro__", [factory])):  # an option may be inherited
        names |= getattr(inspect.getmodule(definer), "__dict__", {})
    try:
        holder = types.SimpleNamespace(__annotations__={option: options_of(factory)[option].annotation})
        annotation = typing.get_type_hints(holder, names, include_extras=True)[option]
    except Exception:
        return _ANYTHING
    return _rule(annotation)


def _rule(annotation: Any) -> Rule:
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        rules = [_rule(arguments[0]), *(note for note in arguments if isinstance(note, Rule))]
        return Rule(lambda value: all(rule.test(value) for rule in rules), rules[-1].words)
    if origin in (typing.Union, types.UnionType):
        rules = list(map(_rule, arguments))
        words = dict.fromkeys(rule.words for rule in rules if rule.words != "None")
        return Rule(lambda value: any(rule.test(value) for rule in rules), " or ".join(words))
    if origin is Literal:
        return Rule(
            lambda value: any(isinstance(value, type(one)) and value == one for one in arguments),
            " or ".join(map(repr, arguments)),
        )
    if not isinstance(origin, type):
        return _ANYTHING
    if origin in _PLAIN or issubclass(origin, os.PathLike):
        return _PLAIN.get(origin, _PLAIN[os.PathLike])
    if origin.__module__ not in ("builtins", "collections.abc") or origin is bytes:
        return _ANYTHING
    if issubclass(origin, Mapping):
        return _container(Mapping, "a mapping", _rule(arguments[-1]) if arguments else _ANYTHING)
    if issubclass(origin, Iterable):
        is_uniform = len(set(arguments) - {...}) == 1
        kind = Collection if issubclass(origin, Collection) else Iterable
        return _container(kind, "a list", _rule(arguments[0]) if is_uniform else _ANYTHING)
    return _ANYTHING


def _container(kind: Any, words: str, item: Rule) -> Rule:
    def test(value: Any) -> bool:
        if isinstance(value, Mapping):
            return kind is Mapping and all(map(item.test, value.values()))
        if not isinstance(value, kind) or isinstance(value, str | bytes):
            return False
        # A look into a generator would use it up.
        return not isinstance(value, Collection) or all(map(item.test, value))

    return Rule(test, words if item is _ANYTHING else f"{words} (each value {item.words})")


def _quote(name: str, value: object) -> str:
    is_simple = isinstance(value, int | float | str | None) and len(str(value)) <= _LONGEST_QUOTE
    return redact(repr(value)) if is_simple and not is_secret_name(name) else f"this {type(value).__name__}"
