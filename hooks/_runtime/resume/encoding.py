"""Turns a rank's place into one text for a checkpoint, and batches into digests to compare at a resume."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import io
import json
import pickle
import sys
import zlib
from collections.abc import Mapping
from typing import Any

_DEEPEST_BATCH = 8
_SAMPLED = 100  # of a batch's values, evenly spread


def encode(place: object) -> str:
    text = json.dumps(
        place, default=lambda value: list(value) if isinstance(value, bytes) else value.tolist()
    )
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def decode(text: str) -> Any:
    try:
        return json.loads(zlib.decompress(base64.b64decode(text)))
    except zlib.error as error:
        raise ValueError(error) from error


def encode_foreign(state: object) -> str:
    """A loader's own state may hold tensors, tuples and numbers as keys, which JSON would change."""
    file = io.BytesIO()
    sys.modules["torch"].save(state, file)
    return base64.b64encode(file.getvalue()).decode()


def decode_foreign(text: str) -> Any:
    """`None` if it holds objects that are not safe to load."""
    try:
        return sys.modules["torch"].load(io.BytesIO(base64.b64decode(text)), weights_only=True)
    except pickle.UnpicklingError:
        return None


def digest(batch: Any, depth: int = 0) -> int:
    """The same for equal batches in any process. Objects of unknown kinds count by their class alone."""
    if hasattr(batch, "tolist") and hasattr(batch, "ravel"):
        with contextlib.suppress(RuntimeError, TypeError):  # a sparse or a nested tensor
            batch = _sample(batch.ravel()).tolist()
    elif isinstance(batch, Mapping):
        batch = list(batch.values())
    elif dataclasses.is_dataclass(batch):
        batch = [getattr(batch, field.name, None) for field in dataclasses.fields(batch)]
    if isinstance(batch, list | tuple) and depth < _DEEPEST_BATCH:
        text = repr([digest(item, depth + 1) for item in _sample(batch)])
    else:
        text = ascii(batch) if isinstance(batch, int | float | str | bytes) else type(batch).__name__
    return zlib.crc32(text.encode())


def _sample(values: Any) -> Any:
    return values[:: len(values) // _SAMPLED + 1]
