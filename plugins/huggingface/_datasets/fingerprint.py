"""A description of a dataset's steps that is the same in every process.

Pickles are not: they hold addresses, caches and the order of sets. What cannot be described
reliably is left out, so that a resume is never refused for nothing.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from datasets import Dataset

from .._io.files import digest, safe_name

MAX_DEPTH = 8


def describe(value: Any, depth: int = 0, *, compiled: bool) -> Any:
    """With `compiled` a function counts by its bytecode, which differs between Python versions."""

    def inner(one: Any) -> Any:
        return describe(one, depth + 1, compiled=compiled)

    if isinstance(value, str):
        # A file counts by its name, so that data may move.
        return os.path.basename(safe_name(value)) if os.path.isabs(value) or "://" in value else value
    if value is None or isinstance(value, bool | int | float | bytes):
        return value
    if depth > MAX_DEPTH:
        return None
    if isinstance(value, list | tuple):
        return [inner(one) for one in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(one)) for one in value)
    if isinstance(value, dict):
        return [(inner(key), inner(one)) for key, one in value.items()]
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, MethodType):
        config = getattr(value.__self__, "config", None)  # a builder's, which holds a generator function
        owner = [] if compiled else _vocabularies(value.__self__)
        return inner([value.__func__, getattr(config, "generator", None), *owner])
    if isinstance(value, FunctionType):
        # The library's own functions may change with its version while the rows stay the same.
        if (value.__module__ or "").startswith("datasets."):
            return value.__name__
        if compiled:
            return inner(
                [value.__code__, value.__defaults__, _plain(_captured(value, value.__code__.co_names))]
            )
        held = _captured(value, set(_names(value.__code__)))
        words = [found for one in [*held, *(value.__defaults__ or ())] for found in _vocabularies(one)]
        return inner([value.__defaults__, {*_plain(held), *words}])
    if isinstance(value, CodeType):
        return inner([value.co_code, value.co_consts, value.co_names])
    if isinstance(value, np.random.Generator):
        return inner(value.bit_generator.state)
    if isinstance(value, Dataset):
        return len(value), value.column_names
    return type(value).__name__ if compiled else [type(value).__name__, *_vocabularies(value)]


def _names(code: CodeType) -> Iterator[str]:
    """With those of nested code, since only some Python versions compile a comprehension apart."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _captured(function: FunctionType, names: Iterable[str]) -> list[Any]:
    """What the function takes from around it, such as a threshold or a tokenizer."""
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


def _plain(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, int | float | str)]


def _vocabularies(holder: Any) -> list[str]:
    """Hashes of the tokenizers, and the dicts that number their words, in an object and its attributes."""
    if isinstance(holder, type | ModuleType):
        return []
    held = (
        [holder]
        if hasattr(type(holder), "get_vocab")
        else [holder, *getattr(holder, "__dict__", {}).values()]
    )
    found = [one.get_vocab() for one in held if hasattr(type(one), "get_vocab")]
    return sorted(digest(ascii(sorted(one.items()))) for one in [*found, *filter(_numbers_words, held)])


def _numbers_words(value: Any) -> bool:
    """The numbers follow each other without a gap, which tells it from a dict of counters."""
    if not isinstance(value, dict) or {*map(type, value)} != {str} or {*map(type, value.values())} != {int}:
        return False
    numbers = sorted(value.values())
    return len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
