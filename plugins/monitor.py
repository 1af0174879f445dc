"""Speed and memory, as metrics that reach every tracker."""

from __future__ import annotations

import gc
import sys
import time

from trainhooks import ConfigError, Run, hookimpl, require_extra

__all__ = ["Monitor"]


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
        self._since = self._last_iteration_ended = self._collection_began = self._collecting = 0.0
        self._since_iteration = 0

    @hookimpl
    def on_run_start(self) -> None:
        gc.callbacks.append(self._time_collection)
        self._collecting = 0.0

    @hookimpl
    def on_epoch_start(self, run: Run) -> None:
        self._since, self._since_iteration = time.perf_counter(), run.iteration

    @hookimpl
    def on_iteration_end(self, run: Run) -> None:
        self._last_iteration_ended = now = time.perf_counter()
        if now - self._since >= self._interval:
            self._report(run)

    @hookimpl
    def on_epoch_end(self, run: Run) -> None:
        if run.iteration > self._since_iteration:
            self._report(run)

    @hookimpl
    def on_run_end(self) -> None:
        gc.callbacks.remove(self._time_collection)

    def _time_collection(self, phase: str, info: object) -> None:
        if phase == "start":
            self._collection_began = time.perf_counter()
        else:
            self._collecting += time.perf_counter() - self._collection_began

    def _report(self, run: Run) -> None:
        import psutil

        # Up to the last batch, so that the epoch's validation does not count as slow training.
        elapsed = max(self._last_iteration_ended - self._since, 1e-9)
        metrics = {
            "iterations_per_second": (run.iteration - self._since_iteration) / elapsed,
            "memory_mb": psutil.Process().memory_info().rss / 1e6,
            "gc_seconds": self._collecting,
        }
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            metrics["cuda_allocated_mb"] = torch.cuda.memory_allocated() / 1e6
            metrics["cuda_peak_mb"] = torch.cuda.max_memory_allocated() / 1e6
            metrics["cuda_reserved_mb"] = torch.cuda.memory_reserved() / 1e6
        run.log_metrics(metrics)
        self._since, self._since_iteration, self._collecting = time.perf_counter(), run.iteration, 0.0
