"""`spike-guard`: skips an update whose gradients are far larger than the recent ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from trainhooks import Run, get_logger, gradient_norm, hookimpl
from trainhooks.support import Count, Positive, RecentValues, Rule, checked, version_of

__all__ = ["SpikeGuard"]

log = get_logger(__name__)

_STATE_VERSION = 1

_Window = Annotated[int, Rule(lambda count: count >= 2, "a whole number of 2 or more")]
_Steps = Annotated[
    Sequence[Count], Rule(lambda ends: len(ends) == 2 and ends[0] <= ends[1], "a first and a last step")
]


class SpikeGuard:
    """Skips an update whose gradient norm is more than `sigmas` standard deviations above the recent mean.

    Args:
        sigmas: How far above the mean a spike is.
        window: How many of each optimizer's norms are recent. It judges once it has seen half as many.
        skip: Steps to skip whatever their gradients, as `[[first, last], ...]` with both ends included.
    """

    all_ranks = True

    @checked
    def __init__(self, sigmas: Positive = 6.0, window: _Window = 128, *, skip: Sequence[_Steps] = ()) -> None:
        self._sigmas = sigmas
        self._window = window
        self._steps_to_skip = [range(first, last + 1) for first, last in skip]
        self._norms: list[RecentValues] = []  # in the order of the optimizers
        self._skipped = 0

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if run.kind == "fit":
            run.require("gradients", plugin="spike-guard")
            if not run.resumed:
                self._norms = []
                self._skipped = 0

    @hookimpl(tryfirst=True)  # before a plugin that clips
    def on_gradients(self, run: Run, optimizer: Any, step: int) -> None:
        if any(step in steps for steps in self._steps_to_skip):
            self._skip(run, "its step is listed in 'skip'", step=step)
            return
        while len(self._norms) < len(run.optimizers):
            self._norms.append(self._recent(()))
        norm = gradient_norm(optimizer)
        limit = self._norms[run.optimizers.index(optimizer)].add(norm)
        if not math.isfinite(norm) and run.scaler is not None:
            run.skip_update()  # an overflow is no fault, but the scaler's own skip keeps no statistics
        elif not math.isfinite(norm) or norm > limit:
            self._skip(run, "its gradients are too large", step=step, grad_norm=norm, limit=limit)

    def _skip(self, run: Run, reason: str, **details: float) -> None:
        run.skip_update()
        self._skipped += 1
        run.log_metrics({"skipped_updates": self._skipped})
        if run.rank == 0:
            log.warning(f"update skipped: {reason}", **details)

    def _recent(self, norms: Sequence[float]) -> RecentValues:
        return RecentValues(norms, sigmas=self._sigmas, window=self._window)

    def state_dict(self) -> dict[str, Any]:
        norms = [list(recent.values) for recent in self._norms]
        return {"version": _STATE_VERSION, "norms": norms, "skipped": self._skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version_of(state, _STATE_VERSION, "spike-guard")
        self._norms = [self._recent(norms) for norms in state["norms"]]
        self._skipped = state["skipped"]
