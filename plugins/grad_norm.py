"""`grad-norm`: the size of the gradients, as a metric."""

from __future__ import annotations

import math
from typing import Any

from trainhooks import ConfigError, Run, gradient_norm, hookimpl

__all__ = ["GradNorm"]


class GradNorm:
    """Logs the 2-norm of the gradients, before clipping, as `grad_norm` under `system`.

    Args:
        every: Log at every Nth step.
    """

    all_ranks = True

    def __init__(self, every: int = 1) -> None:
        if type(every) is not int or every < 1:
            raise ConfigError(f"grad-norm's 'every' must be a whole number of 1 or more, not {every!r}")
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
            run.log_metrics({"grad_norm" if number == 1 else f"grad_norm_{number}": norm})
