"""Turns a plugin's state into what every framework's checkpoint can hold."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from .errors import StateError
from .metrics import MAX_DEPTH


def plain_copy(value: Any, where: str, depth: int = 0) -> Any:
    """A deep copy made only of what `torch.load(weights_only=True)` accepts."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if depth >= MAX_DEPTH:
        raise StateError(f"{where} contains itself or is nested deeper than {MAX_DEPTH} levels")
    if isinstance(value, float):  # numpy.float64
        return float(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if hasattr(value, "full_tensor"):
            raise StateError(f"{where} is sharded, but only rank 0's state is saved: keep its full_tensor()")
        with torch.inference_mode(False):
            return torch.Tensor.as_subclass(value.detach().to("cpu", copy=True), torch.Tensor)
    if isinstance(value, Mapping):
        return {
            plain_copy(key, f"a key of {where}", depth + 1): plain_copy(item, f"{where}[{key!r}]", depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [plain_copy(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    raise StateError(
        f"{where} is of type {type(value).__name__}, but saved state must be plain data: "
        f"None, bool, int, float, str, bytes, tensors, and lists, tuples and dicts of them"
    )
