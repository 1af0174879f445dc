"""A description of a dataset's steps that is the same in every process.

Pickles are not: they hold addresses, caches and the order of sets. What cannot be described
reliably is left out, so that a resume is never refused for nothing.
"""

from __future__ import annotations

import os
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from datasets import Dataset

from .._io.files import safe_name

MAX_DEPTH = 8


def describe(value: Any, depth: int = 0) -> Any:
    def inner(one: Any) -> Any:
        return describe(one, depth + 1)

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
        return inner([value.__func__, getattr(config, "generator", None)])
    if isinstance(value, FunctionType):
        # The library's own functions may change with its version while the rows stay the same.
        is_library = (value.__module__ or "").startswith("datasets.")
        return value.__name__ if is_library else inner([value.__code__, value.__defaults__, _captured(value)])
    if isinstance(value, CodeType):
        return inner([value.co_code, value.co_consts, value.co_names])
    if isinstance(value, np.random.Generator):
        return inner(value.bit_generator.state)
    if isinstance(value, Dataset):
        return len(value), value.column_names
    return type(value).__name__


def _captured(function: FunctionType) -> list[Any]:
    """Plain values that the function takes from around it, such as a threshold."""
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    return [value for value in values if isinstance(value, int | float | str)]
