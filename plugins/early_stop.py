"""`early-stop`: stops training when a metric no longer improves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

from trainhooks import Run, get_logger, hookimpl
from trainhooks.support import Count, NonNegative, Text, checked, direction_of, version_of

__all__ = ["EarlyStop"]

log = get_logger(__name__)

_STATE_VERSION = 1
_MAX_NAMES_SHOWN = 50


class EarlyStop:
    """Stops after `patience` evaluations in a row that do not beat the best by more than `min_delta`.

    Args:
        metric: The metric's name. It is also found behind its stage, as `val_loss` or `val/loss`.
        mode: Whether lower (`min`) or higher (`max`) is better. By default, what the name tells, or `min`.
        patience: How many evaluations without improvement end the run.
        min_delta: The change that an improvement must exceed.
        stage: The stage in which the metric is logged. At `train`, each epoch counts as an evaluation.
    """

    @checked
    def __init__(
        self,
        metric: Text = "loss",
        *,
        mode: Literal["min", "max"] | None = None,
        patience: Count = 3,
        min_delta: NonNegative = 0.0,
        stage: Text = "val",
    ) -> None:
        self._metric = metric
        self._mode = mode or direction_of(metric) or "min"
        self._patience = patience
        self._min_delta = min_delta
        self._stage = stage
        self._start_afresh()

    def _start_afresh(self, best: float | None = None, waited: int = 0) -> None:
        # These two leave out the latest evaluation, whose score is the mean of its values so far.
        self._best = best
        self._waited = waited
        self._total = 0.0
        self._count = 0

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._names_seen: set[tuple[str, str]] | None = set() if run.kind == "fit" else None
        self._latest_at: object = None
        self._usual_count = 0
        self._is_evaluating = False
        if run.kind == "fit" and not run.resumed:
            self._start_afresh()
        if self._waited >= self._patience:
            self._judge(run)

    @hookimpl
    def on_eval_start(self) -> None:
        self._is_evaluating = True

    @hookimpl
    def on_metrics(self, run: Run, metrics: Mapping[str, float], stage: str, iteration: int) -> None:
        spellings = (self._metric, f"{stage}_{self._metric}", f"{stage}/{self._metric}")
        values = [metrics[name] for name in spellings if name in metrics]
        if not (values and stage == self._stage and run.kind == "fit"):
            if self._names_seen is not None:
                self._names_seen.update((stage, name) for name in metrics)
            return
        self._names_seen = None
        if stage != "train" and self._latest_at != iteration:
            self._close_evaluation()
            self._latest_at = iteration
        self._total += values[0]
        self._count += 1
        # An evaluation that the loop does not announce is over once it has as many values as the last.
        if stage != "train" and not self._is_evaluating and self._count >= self._usual_count:
            self._judge(run)

    @hookimpl
    def on_eval_end(self, run: Run) -> None:
        self._is_evaluating = False
        if self._stage != "train":
            self._close_evaluation()
            self._judge(run)

    @hookimpl
    def on_epoch_end(self, run: Run) -> None:
        if self._stage != "train" or run.stop_reason is None:  # else a resume will complete the epoch
            self._close_evaluation()
            self._judge(run)
        if any(stage == self._stage for stage, _ in self._names_seen or ()):
            self._report_if_missing()

    @hookimpl
    def on_run_end(self, status: str) -> None:
        if status == "completed":
            self._report_if_missing()

    def _standing(self) -> tuple[float | None, int]:
        """The best score and the evaluations since, with the latest."""
        if not self._count:
            return self._best, self._waited
        score = self._total / self._count
        sign = 1 if self._mode == "max" else -1
        if math.isfinite(score) and (self._best is None or sign * (score - self._best) > self._min_delta):
            return score, 0
        return self._best, self._waited + 1

    def _close_evaluation(self) -> None:
        self._usual_count = self._count or self._usual_count
        self._start_afresh(*self._standing())

    def _judge(self, run: Run) -> None:
        best, waited = self._standing()
        if waited >= self._patience and run.kind == "fit":
            run.stop(f"{self._stage} {self._metric} did not improve on {best} in {waited} checks")

    def _report_if_missing(self) -> None:
        if self._names_seen is not None:
            names = [f"{name} ({stage})" for stage, name in sorted(self._names_seen)[:_MAX_NAMES_SHOWN]]
            self._names_seen = None
            log.warning(
                "early-stop has not seen its metric",
                metric=self._metric,
                stage=self._stage,
                seen=", ".join(names),
            )

    def state_dict(self) -> dict[str, Any]:
        state = {"version": _STATE_VERSION, "watched": [self._stage, self._metric, self._mode]}
        if self._stage == "train":  # its epoch may be half done
            return {**state, "best": self._best, "waited": self._waited, "epoch": [self._total, self._count]}
        best, waited = self._standing()
        return {**state, "best": best, "waited": waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version_of(state, _STATE_VERSION, "early-stop")
        if state["watched"] == self.state_dict()["watched"]:
            self._start_afresh(state["best"], state["waited"])
            self._total, self._count = state.get("epoch", (0.0, 0))
        else:
            self._start_afresh()
            log.warning(
                "early-stop starts afresh: its saved state is of another metric", saved=state["watched"]
            )
