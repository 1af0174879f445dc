"""Stops training when a metric no longer improves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

from trainhooks import ConfigError, Run, StateError, get_logger, hookimpl

__all__ = ["EarlyStop"]

log = get_logger(__name__)

_STATE_VERSION = 1
_MAX_NAMES_SHOWN = 50


class EarlyStop:
    """Stops after `patience` values in a row that do not beat the best by more than `min_delta`.

    Args:
        metric: The metric's name.
        mode: Whether lower (`min`) or higher (`max`) is better.
        patience: How many values without improvement end the run.
        min_delta: The change that an improvement must exceed.
        stage: The stage in which the metric is logged.
    """

    def __init__(
        self,
        metric: str = "loss",
        *,
        mode: Literal["min", "max"] = "min",
        patience: int = 3,
        min_delta: float = 0.0,
        stage: str = "val",
    ) -> None:
        if mode not in ("min", "max"):
            raise ConfigError(f"early-stop's 'mode' must be 'min' or 'max', not {mode!r}")
        if type(patience) is not int or patience < 1:
            raise ConfigError(
                f"early-stop's 'patience' must be a whole number of 1 or more, not {patience!r}"
            )
        if not (isinstance(min_delta, int | float) and min_delta >= 0):
            raise ConfigError(f"early-stop's 'min_delta' must be a number of 0 or more, not {min_delta!r}")
        self._metric, self._mode, self._stage = metric, mode, stage
        self._patience, self._min_delta = patience, min_delta
        self._best: float | None = None
        self._waited = 0
        self._names_seen: set[tuple[str, str]] = set()
        self._accounted_for = False

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._names_seen, self._accounted_for = set(), run.kind != "fit"
        if run.kind == "fit" and not run.resumed:
            self._best, self._waited = None, 0

    @hookimpl
    def on_metrics(self, run: Run, metrics: Mapping[str, float], stage: str) -> None:
        if run.kind == "fit" and stage == self._stage and self._metric in metrics:
            self._accounted_for = True
            self._judge(run, metrics[self._metric])
        elif not self._accounted_for:
            self._names_seen.update((stage, name) for name in metrics)

    @hookimpl
    def on_epoch_end(self) -> None:
        if any(stage == self._stage for stage, _ in self._names_seen):
            self._report_if_missing()

    @hookimpl
    def on_run_end(self, status: str) -> None:
        if status == "completed":
            self._report_if_missing()

    def _judge(self, run: Run, value: float) -> None:
        gain = (
            math.inf
            if self._best is None
            else self._best - value
            if self._mode == "min"
            else value - self._best
        )
        if math.isfinite(value) and gain > self._min_delta:
            self._best, self._waited = value, 0
            return
        self._waited += 1
        if self._waited >= self._patience:
            run.stop(f"{self._stage} {self._metric} did not improve on {self._best} in {self._waited} checks")

    def _report_if_missing(self) -> None:
        if not self._accounted_for:
            self._accounted_for = True
            seen = ", ".join(
                f"{name} ({stage})" for stage, name in sorted(self._names_seen)[:_MAX_NAMES_SHOWN]
            )
            log.warning(
                "early-stop has not seen its metric", metric=self._metric, stage=self._stage, seen=seen
            )

    def state_dict(self) -> dict[str, Any]:
        watched = [self._stage, self._metric, self._mode]
        return {"version": _STATE_VERSION, "watched": watched, "best": self._best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["version"] != _STATE_VERSION:
            raise StateError(f"early-stop's saved state has version {state['version']}: upgrade trainhooks")
        if state["watched"] == self.state_dict()["watched"]:
            self._best, self._waited = state["best"], state["waited"]
        else:
            self._best, self._waited = None, 0
            log.warning(
                "early-stop starts afresh: its saved state is of another metric", saved=state["watched"]
            )
