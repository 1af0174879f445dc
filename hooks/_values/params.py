"""Turns hyperparameters into a flat mapping of names to plain data."""

from __future__ import annotations

import dataclasses
import enum
import math
import os
import sys
from collections.abc import Mapping, Sequence, Set
from types import SimpleNamespace
from typing import Any

from .errors import ConfigError
from .metrics import MAX_DEPTH, ReadOnly
from .secrets import MASK, is_secret_name, redact

MAX_ITEMS = 1_000
MAX_VALUES = 100_000
_MAX_REPR = 1_000


def flatten_params(params: object) -> ReadOnly[Any]:
    """A copy of `params` with nested names joined by `/` and secrets masked."""
    if _fields(params) is None:
        raise ConfigError(
            f"params must be a mapping, an argparse Namespace or a dataclass instance, "
            f"not {type(params).__name__}"
        )
    flat: dict[str, Any] = {}
    _flatten(_Copier().copy(params, "params", ()), "", flat)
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


class _Copier:
    def __init__(self) -> None:
        self._values = 0

    def copy(self, value: Any, name: str, parents: tuple[int, ...]) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(f"params hold more than {MAX_VALUES:,} values: leave data out of them")
        if isinstance(value, enum.Enum):
            value = value.value if isinstance(value, str) else value.name
        if value is None or isinstance(value, bool):
            return value
        fields = _fields(value)
        is_secret = is_secret_name(name)
        if is_secret and fields is None and value != "":
            return MASK
        if isinstance(value, str | os.PathLike):
            return redact(str(value))
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        if id(value) in parents or len(parents) >= MAX_DEPTH:
            return f"<{type(value).__name__} that contains itself or lies deeper than {MAX_DEPTH} levels>"
        parents = (*parents, id(value))
        if fields is not None:
            # All that lies below a secret's name goes by that name.
            return {str(k): self.copy(v, name if is_secret else str(k), parents) for k, v in fields.items()}
        if hasattr(value, "tolist") and isinstance(getattr(value, "shape", None), tuple):
            if math.prod(value.shape) > MAX_ITEMS or getattr(value, "is_meta", False):
                return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
            return self.copy(value.tolist(), name, parents)
        if isinstance(value, Sequence | Set) and not isinstance(value, bytes | bytearray):
            if len(value) > MAX_ITEMS:
                return f"<{type(value).__name__} of {len(value):,} items>"
            items = sorted(value, key=str) if isinstance(value, Set) else value
            return [self.copy(item, name, parents) for item in items]
        return redact(str(value))[:_MAX_REPR]
