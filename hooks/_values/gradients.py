"""The norm of an optimizer's gradients."""

from __future__ import annotations

import math
import sys
from typing import Any


def gradient_norm(optimizer: Any) -> float:
    """The 2-norm of all of an optimizer's gradients, with one transfer from each device.

    With sharded gradients (DTensors) it is the norm of the whole, and every rank must ask for it.
    """
    torch = sys.modules["torch"]
    groups: dict[tuple[Any, ...], list[Any]] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                gradient = gradient.coalesce().values() if gradient.is_sparse else gradient
                spread = None if type(gradient) is torch.Tensor else _spread(gradient)
                groups.setdefault((gradient.device, gradient.dtype, spread), []).append(gradient)
    totals: dict[Any, list[Any]] = {}
    with torch.no_grad():
        for (device, dtype, spread), gradients in groups.items():
            # In half precision the sum would overflow, or lose its digits.
            wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else None
            total = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, 2, dtype=wide)))
            totals.setdefault(device, []).append(total.full_tensor() if spread else total)
        return math.hypot(*(norm for norms in totals.values() for norm in torch.stack(norms).tolist()))


def _spread(gradient: Any) -> tuple[Any, ...] | None:
    return (gradient.device_mesh, gradient.placements) if hasattr(gradient, "placements") else None
