"""`spike-guard`: skips an update whose gradients are far larger than the recent ones."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import Any

from trainhooks import ConfigError, Run, StateError, get_logger, gradient_norm, hookimpl

__all__ = ["SpikeGuard"]

log = get_logger(__name__)

_STATE_VERSION = 1
# As a share of the mean. Among nearly equal norms, the least rise would else count as a spike.
_LEAST_DEVIATION = 0.05


class SpikeGuard:
    """Skips an update whose gradient norm is more than `sigmas` standard deviations above the recent mean.

    Args:
        sigmas: How far above the mean a spike is.
        window: How many of each optimizer's norms are recent. It judges once it has seen half as many.
    """

    all_ranks = True

    def __init__(self, sigmas: float = 6.0, window: int = 128) -> None:
        if isinstance(sigmas, bool) or not (isinstance(sigmas, int | float) and sigmas > 0):
            raise ConfigError(f"spike-guard's 'sigmas' must be a number above 0, not {sigmas!r}")
        if type(window) is not int or window < 2:
            raise ConfigError(f"spike-guard's 'window' must be a whole number of 2 or more, not {window!r}")
        self._sigmas, self._window = sigmas, window
        self._norms: dict[int, list[float]] = {}  # by the optimizer's place
        self._skipped = 0

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if run.kind == "fit":
            run.require("gradients", plugin="spike-guard")
            if not run.resumed:
                self._norms, self._skipped = {}, 0

    @hookimpl(tryfirst=True)  # before a plugin that clips
    def on_gradients(self, run: Run, optimizer: Any, step: int) -> None:
        norm, recent = gradient_norm(optimizer), self._norms.setdefault(run.optimizers.index(optimizer), [])
        limit = self._limit(recent)
        if math.isfinite(norm):
            # A spike counts as the limit: it hides no later spike, yet a lasting rise is accepted in time.
            recent[:] = [*recent[1 - self._window :], min(norm, limit)]
            if norm <= limit:
                return
        elif run.scaler is not None:  # the scaler skips an overflow by itself
            return
        run.skip_update()
        self._skipped += 1
        run.log_metrics({"skipped_updates": self._skipped})
        if run.rank == 0:
            log.warning("update skipped: its gradients are too large", step=step, grad_norm=norm, limit=limit)

    def _limit(self, recent: list[float]) -> float:
        if len(recent) < max(self._window // 2, 2) or not (mean := statistics.fmean(recent)):
            return math.inf
        deviation = math.dist(recent, [mean] * len(recent)) / math.sqrt(len(recent) - 1)
        return mean + self._sigmas * max(deviation, _LEAST_DEVIATION * mean)

    def state_dict(self) -> dict[str, Any]:
        norms = [self._norms.get(place, []) for place in range(max(self._norms, default=-1) + 1)]
        return {"version": _STATE_VERSION, "norms": norms, "skipped": self._skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["version"] != _STATE_VERSION:
            raise StateError(f"spike-guard's saved state has version {state['version']}: upgrade trainhooks")
        self._norms, self._skipped = dict(enumerate(map(list, state["norms"]))), state["skipped"]
