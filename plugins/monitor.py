"""Speed, memory and time left, as metrics that reach every tracker."""

from __future__ import annotations

import dataclasses
import gc
import sys
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from trainhooks import ConfigError, Run, hookimpl, require_extra

__all__ = ["Monitor"]


@dataclasses.dataclass
class _Window:
    """The training since the last report."""

    began: float = 0.0
    iteration: int = 0
    seconds: float = 0.0  # up to the end of its last batch, less evaluations
    evaluating: float = 0.0
    waiting: float | None = None
    samples: int = 0
    tokens: int = 0


class Monitor:
    """Logs `system` metrics for rank 0 at an interval and at each epoch's end.

    Args:
        interval: The seconds between reports.
    """

    def __init__(self, *, interval: float = 10.0) -> None:
        require_extra("monitor", "psutil")
        if not (isinstance(interval, int | float) and interval >= 0):
            raise ConfigError(f"monitor's 'interval' must be 0 or more seconds, not {interval!r}")
        self._interval = interval
        self._window = _Window()
        self._first: _Window | None = None  # the run's first
        self._evaluations: list[float] = []  # when each open one began
        self._collection_began = self._collecting = 0.0

    @hookimpl
    def on_run_start(self) -> None:
        gc.callbacks.append(self._time_collection)
        self._collecting, self._first = 0.0, None

    @hookimpl
    def on_epoch_start(self, run: Run) -> None:
        self._window = _Window(perf_counter(), run.iteration)
        self._first = self._first or self._window

    @hookimpl(specname="on_data_wait")
    def _waited(self, seconds: float) -> None:
        self._window.waiting = (self._window.waiting or 0) + seconds

    @hookimpl(specname="on_batch")
    def _count(self, batch: Any) -> None:
        if not self._evaluations:
            self._window.samples += _samples_in(batch)
            if isinstance(batch, Mapping) and hasattr(batch.get("input_ids"), "numel"):
                self._window.tokens += batch["input_ids"].numel()

    @hookimpl(specname="on_eval_start", tryfirst=True)
    def _pause(self) -> None:
        self._evaluations.append(perf_counter())

    @hookimpl(specname="on_eval_end", trylast=True)
    def _go_on(self) -> None:
        began = self._evaluations.pop()
        if not self._evaluations:
            self._window.evaluating += perf_counter() - began

    @hookimpl
    def on_iteration_end(self, run: Run) -> None:
        window = self._window
        window.seconds = perf_counter() - window.began - window.evaluating
        if window.seconds >= self._interval:
            self._report(run)

    @hookimpl
    def on_epoch_end(self, run: Run) -> None:
        if run.iteration > self._window.iteration:
            self._report(run)

    @hookimpl
    def on_run_end(self) -> None:
        gc.callbacks.remove(self._time_collection)

    def _time_collection(self, phase: str, info: object) -> None:
        if phase == "start":
            self._collection_began = perf_counter()
        else:
            self._collecting += perf_counter() - self._collection_began

    def _report(self, run: Run) -> None:
        window, first, seconds = self._window, self._first or self._window, max(self._window.seconds, 1e-9)
        counts = {
            "iterations": run.iteration - window.iteration,
            "samples": window.samples,
            "tokens": window.tokens,
        }
        metrics = {f"{name}_per_second": count / seconds for name, count in counts.items() if count}
        if window.waiting is not None:
            metrics["data_wait_share"] = min(window.waiting / seconds, 1.0)
        if run.optimizers and "lr" in (group := run.optimizers[0].param_groups[0]):
            metrics["learning_rate"] = group["lr"]
        if run.total_iterations is not None:
            # At the whole run's pace, since evaluations and checkpoints are still to come too.
            pace = (perf_counter() - first.began) / (run.iteration - first.iteration)
            metrics["seconds_left"] = max(run.total_iterations - run.iteration, 0) * pace
        run.log_metrics({**metrics, "gc_seconds": self._collecting, **_memory()})
        self._window, self._collecting = _Window(perf_counter(), run.iteration), 0.0


def _samples_in(batch: Any, depth: int = 3) -> int:
    """The length of the first tensor or array in a batch, or 0."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    parts = (
        batch.values() if isinstance(batch, Mapping) else batch[:8] if isinstance(batch, tuple | list) else ()
    )
    return next(filter(None, (_samples_in(part, depth - 1) for part in parts)), 0) if depth else 0


def _memory() -> dict[str, float]:
    import psutil

    memory = {"memory_mb": psutil.Process().memory_info().rss / 1e6}
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        memory["cuda_allocated_mb"] = torch.cuda.memory_allocated() / 1e6
        memory["cuda_peak_mb"] = torch.cuda.max_memory_allocated() / 1e6
        memory["cuda_reserved_mb"] = torch.cuda.memory_reserved() / 1e6
    return memory
