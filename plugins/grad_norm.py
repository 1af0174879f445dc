"""`grad-norm`: the size of the gradients, as a metric."""

from __future__ import annotations

import math
from typing import Any

from trainhooks import Run, gradient_norm, hookimpl
from trainhooks.support import Count, checked

__all__ = ["GradNorm"]


class GradNorm:
    """Logs the 2-norm of the gradients, before clipping, as `grad_norm` under `system`.

    Args:
        every: Log at every Nth step.
    """

    all_ranks = True

    @checked
    def __init__(self, every: Count = 1) -> None:
        self._every = every

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if run.kind == "fit":
            run.require("gradients", plugin="grad-norm")

    @hookimpl(tryfirst=True)  # before a plugin that clips
    def on_gradients(self, run: Run, optimizer: Any, step: int) -> None:
        if step % self._every:
            return
        norm = gradient_norm(optimizer)
        if math.isfinite(norm) or run.scaler is None:  # an overflow is how a scaler finds its scale
            number = run.optimizers.index(optimizer) + 1
            name = "changed_grad_norm" if run.gradients_changed else "grad_norm"
            run.log_metrics({name if number == 1 else f"{name}_{number}": norm})
