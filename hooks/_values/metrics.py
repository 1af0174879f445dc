"""Turns what users log into a flat mapping of names to floats."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from .logging import get_logger

MAX_DEPTH = 32
MAX_VECTOR = 128
_MAX_WARNINGS = 100

log = get_logger("trainhooks")
V = TypeVar("V")
_OnDevice = dict[Any, list[tuple[dict[str, float], str, Any]]]


class ReadOnly(dict[str, V]):
    """One delivery, shared by all plugins. Unlike a mapping proxy it pickles, so a plugin may keep it."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this mapping is shared by all plugins and read-only: copy it with dict(...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class MetricConverter:
    """Converts metrics, and warns once for each name that it has to skip.

    With `vectors`, a short vector becomes `name/0`, `name/1` and so on. That is wrong for all that a
    training step returns, where a vector holds a label or a prediction for each row.
    """

    def __init__(self, *, vectors: bool) -> None:
        self._vectors = vectors
        self._warned: set[str] = set()

    def __call__(self, metrics: Mapping[Any, Any]) -> ReadOnly[float]:
        for name, value in metrics.items():
            if type(value) is not float or type(name) is not str:
                return self.together([metrics])[0]
        return ReadOnly(metrics)

    def together(self, several: Sequence[Mapping[Any, Any]]) -> list[ReadOnly[float]]:
        """Convert several mappings, with one transfer from each device."""
        on_device: _OnDevice = {}
        converted = [self._convert(metrics, on_device) for metrics in several]
        for device, waiting in on_device.items():
            values = _transfer(sys.modules["torch"], device, [tensor for _, _, tensor in waiting])
            for (numbers, name, _), value in zip(waiting, values, strict=True):
                numbers[name] = value
        return list(map(ReadOnly, converted))

    def _convert(self, metrics: Mapping[Any, Any], on_device: _OnDevice) -> dict[str, float]:
        torch = sys.modules.get("torch")
        numbers: dict[str, float] = {}
        for name, value in self._leaves(metrics, "", ()):
            if name in numbers:
                self._skip(name, "two values have this name; rename one")
            elif torch is not None and isinstance(value, torch.Tensor):
                # A short last batch must not turn predictions into a metric.
                is_data = value.numel() != 1 or (name in self._warned and value.dim() > 0)
                if is_data or value.is_complex() or value.is_meta:
                    self._skip(
                        name, f"a {value.dtype} tensor of shape {tuple(value.shape)} is not one number"
                    )
                elif hasattr(value, "placements"):  # a DTensor
                    # Gathering it here would hang, since the other ranks may deliver nothing.
                    if all(placement.is_replicate() for placement in value.placements):
                        on_device.setdefault(value.device, []).append((numbers, name, value.to_local()))
                    else:
                        self._skip(name, "it is spread over the ranks; log its full_tensor() on all of them")
                elif value.is_cpu:
                    numbers[name] = float(value.item())
                else:
                    numbers[name] = 0.0  # keeps its place until the transfer
                    on_device.setdefault(value.device, []).append((numbers, name, value))
            elif (number := _as_float(value)) is not None:
                numbers[name] = number
            else:
                self._skip(name, f"a value of type {type(value).__name__} is not one number")
        return numbers

    def _leaves(
        self, metrics: Mapping[Any, Any], prefix: str, parents: tuple[int, ...]
    ) -> Iterator[tuple[str, Any]]:
        parents = (*parents, id(metrics))
        for key, value in metrics.items():
            name = f"{prefix}{key}"
            if self._vectors and (elements := _elements(value)):
                yield from ((f"{name}/{index}", element) for index, element in enumerate(elements))
            elif not isinstance(value, Mapping):
                yield name, value
            elif id(value) in parents or len(parents) >= MAX_DEPTH:
                self._skip(name, f"it contains itself or is nested deeper than {MAX_DEPTH} levels")
            else:
                yield from self._leaves(value, f"{name}/", parents)

    def _skip(self, name: str, reason: str) -> None:
        if name not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(name)
            log.warning("metric skipped", metric=name, reason=reason)


def _elements(value: Any) -> list[Any]:
    """The numbers of a short vector, still on their device. Empty for anything else."""
    if isinstance(value, list | tuple):
        is_short = 1 < len(value) <= MAX_VECTOR
        return list(value) if is_short and all(hasattr(item, "__float__") for item in value) else []
    shape = getattr(value, "shape", None)
    if not (isinstance(shape, tuple) and shape and 1 < max(shape) == math.prod(shape) <= MAX_VECTOR):
        return []
    is_local = hasattr(value, "flatten") and not hasattr(value, "placements")
    return list(value.flatten()) if is_local and not getattr(value, "is_sparse", False) else []


def _as_float(value: Any) -> float | None:
    try:
        if hasattr(value, "item"):  # NumPy and its likes; raises unless there is exactly one element
            value = value.item()
        return float(value) if hasattr(value, "__float__") else None
    except (TypeError, ValueError, OverflowError):
        return None


def _transfer(torch: Any, device: Any, tensors: list[Any]) -> list[float]:
    """Each read from an accelerator waits for it, so read all of a delivery at once."""
    # Stacking mixed types as they are would round a large integer to half precision.
    widest = torch.float32 if device.type == "mps" else torch.float64
    values: list[float] = torch.stack([tensor.detach().reshape(()).to(widest) for tensor in tensors]).tolist()
    return values
