"""The norm of an optimizer's gradients, and what a spike among such values is."""

from __future__ import annotations

import math
import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

# As a share of the mean. Among nearly equal values, the least rise would else count as a spike.
_LEAST_DEVIATION = 0.05


def gradient_norm(optimizer: Any) -> float:
    """The 2-norm of all of an optimizer's gradients, with one transfer for each device and type.

    With sharded gradients (DTensors) it is the norm of the whole, and every rank must ask for it.
    """
    return math.hypot(*(norm for _, norm in gradient_norms(optimizer)))


def gradient_norms(optimizer: Any) -> list[tuple[Any, float]]:
    """Each of an optimizer's parameters that has a gradient, with the 2-norm of that gradient."""
    torch = sys.modules["torch"]
    alike: dict[tuple[Any, ...], list[tuple[Any, Any]]] = defaultdict(list)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is not None:
                gradient = gradient.coalesce().values() if gradient.is_sparse else gradient
                spread = None if type(gradient) is torch.Tensor else _spread(gradient)
                alike[gradient.device, gradient.dtype, spread].append((parameter, gradient))
    found: list[tuple[Any, float]] = []
    for (device, dtype, spread), pairs in alike.items():
        parameters, gradients = zip(*pairs, strict=True)
        # In half precision the sum would overflow, or lose its digits.
        wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else None
        norms = torch._foreach_norm(gradients, 2, dtype=wide)
        if spread or device.type != "cpu":
            together = torch.stack(norms)
            numbers = (together.full_tensor() if spread else together).tolist()
        else:
            numbers = map(torch.Tensor.item, norms)
        found += zip(parameters, numbers, strict=True)
    return found


def _spread(gradient: Any) -> tuple[Any, ...] | None:
    return (gradient.device_mesh, gradient.placements) if hasattr(gradient, "placements") else None


class RecentValues:
    """The last `window` values of a series. A spike is over `sigmas` standard deviations above their mean."""

    def __init__(self, values: Iterable[float] = (), *, sigmas: float = 6.0, window: int = 128) -> None:
        self.values = deque(values, maxlen=window)
        self._sigmas = sigmas
        self._enough = max(window // 2, 2)

    def add(self, value: float) -> float:
        """Take in a value. Returns the limit to judge it by, which is infinite while too few are known."""
        limit = self._limit()
        if math.isfinite(value):
            # A spike counts as the limit: it hides no later spike, yet a lasting rise is accepted in time.
            self.values.append(min(value, limit))
        return limit

    def _limit(self) -> float:
        count = len(self.values)
        mean = math.fsum(self.values) / count if count >= self._enough else 0
        if not mean:
            return math.inf
        deviation = math.dist(self.values, [mean] * count) / math.sqrt(count - 1)
        return mean + self._sigmas * max(deviation, _LEAST_DEVIATION * abs(mean))
