"""Turns hyperparameters into a flat mapping of names to plain data."""

from __future__ import annotations

import dataclasses
import enum
import math
import os
import sys
from collections.abc import Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any, NamedTuple

from .errors import ConfigError
from .metrics import MAX_DEPTH, ReadOnly
from .secrets import MASK, is_secret_name, redact

MAX_ITEMS = 1_000
MAX_VALUES = 100_000
MAX_TEXT = 100_000
_MAX_REPR = 1_000
_CHARACTERS_PER_VALUE = 100


def flatten_params(params: object) -> ReadOnly[Any]:
    """A copy of `params` with nested names joined by `/` and secrets masked.

    A value that is too large or cannot be read becomes a short description, and the others stay.
    """
    fields = _fields(params)
    if fields is None:
        raise ConfigError(
            f"params must be a mapping, an argparse Namespace or a dataclass instance, "
            f"not {type(params).__name__}"
        )
    if len(fields) > MAX_VALUES:
        raise ConfigError(f"params have more than {MAX_VALUES:,} names: leave data out of them")
    flat: dict[str, Any] = {}
    _flatten(_Copier().copy(params, is_secret=False, depth=0).value, "", flat)
    return ReadOnly(flat)


def _flatten(tree: dict[str, Any], prefix: str, flat: dict[str, Any]) -> None:
    for key, value in tree.items():
        name = prefix + key
        if isinstance(value, dict) and value:
            _flatten(value, f"{name}/", flat)
        elif flat.setdefault(name, value) is not value:
            raise ConfigError(f"two params are named {name!r} once nested names are joined: rename one")


def _fields(value: Any) -> Mapping[Any, Any] | None:
    argparse = sys.modules.get("argparse")
    if isinstance(value, Mapping):
        return value
    if isinstance(value, SimpleNamespace) or (argparse and isinstance(value, argparse.Namespace)):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if hasattr(type(value), "model_fields") and hasattr(value, "model_dump"):  # pydantic
        return dict(value)
    return None


class _Copy(NamedTuple):
    value: Any
    weight: int = 1  # how many values it holds, with long text counted as several


class _Copier:
    def __init__(self) -> None:
        # A container that appears many times is copied once. It is kept, so that its id stays its own.
        self._seen: dict[tuple[int, bool], tuple[object, _Copy]] = {}

    def copy(self, value: Any, is_secret: bool, depth: int) -> _Copy:
        if isinstance(value, enum.Enum):
            value = value.value if isinstance(value, str) else value.name
        if value is None or isinstance(value, bool):
            return _Copy(value)
        fields = _fields(value)
        if is_secret and fields is None and value != "":
            return _Copy(MASK)
        if isinstance(value, int | float):
            return _Copy(int(value) if isinstance(value, int) else float(value))
        kind = type(value).__name__
        if hasattr(value, "tolist") and isinstance(getattr(value, "shape", None), tuple):
            if math.prod(value.shape) > MAX_ITEMS or getattr(value, "is_meta", False):
                return _Copy(f"<{kind} of shape {tuple(value.shape)}>")
            return self.copy(value.tolist(), is_secret, depth + 1)
        if fields is None and (isinstance(value, str | bytes) or not isinstance(value, Sequence | Set)):
            longest = MAX_TEXT if isinstance(value, str | os.PathLike) else _MAX_REPR
            text = redact(str(value)[: 2 * longest])[:longest]  # cut last, or half a secret could stay
            return _Copy(text, 1 + len(text) // _CHARACTERS_PER_VALUE)
        if depth and len(value if fields is None else fields) > MAX_ITEMS:
            return _Copy(f"<{kind} of {len(fields or value):,} items>")
        key = id(value), is_secret
        if key not in self._seen:
            self._seen[key] = value, _Copy(f"<{kind} that contains itself or lies over {MAX_DEPTH} deep>")
            if depth < MAX_DEPTH:
                copy = self._list(value, depth) if fields is None else self._dict(fields, is_secret, depth)
                self._seen[key] = value, copy
        return self._seen[key][1]

    def _dict(self, fields: Mapping[Any, Any], is_secret: bool, depth: int) -> _Copy:
        # All that lies below a secret's name is secret.
        copies = {
            str(key): self._item(fields, key, is_secret or is_secret_name(str(key)), depth) for key in fields
        }
        weight = sum(copy.weight for copy in copies.values())
        for name, copy in sorted(copies.items(), key=lambda item: -item[1].weight):
            if weight > MAX_VALUES:
                copies[name] = _Copy(f"<{type(copy.value).__name__} that is too large>")
                weight -= copy.weight - 1
        return _Copy({name: copy.value for name, copy in copies.items()}, max(weight, 1))

    def _list(self, value: Any, depth: int) -> _Copy:
        items = sorted(value, key=str) if isinstance(value, Set) else value
        copies: list[Any] = []
        weight = 1
        for index in range(len(items)):
            # As in the words of a command: ["--token", "..."].
            option = copies[-1] if copies and isinstance(copies[-1], str) else ""
            copy = self._item(items, index, option.startswith("--") and is_secret_name(option), depth)
            copies.append(copy.value)
            weight += copy.weight
            if weight > MAX_VALUES:
                break  # the mapping that holds this list describes it instead
        return _Copy(copies, weight)

    def _item(self, container: Any, key: Any, is_secret: bool, depth: int) -> _Copy:
        try:
            return self.copy(container[key], is_secret, depth + 1)
        except Exception as error:  # such as a value that a Hydra config leaves unset
            return _Copy(f"<not readable: {type(error).__name__}>")
