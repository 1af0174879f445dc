"""`profile`: where the time of a few iterations goes."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection
from typing import Any

from trainhooks import Run, Signals, find_place, get_logger, hookimpl
from trainhooks.support import Count, checked, keeping_random

__all__ = ["Profile"]

log = get_logger(__name__)

_TRACE = "profile/trace"
_MOST_OPERATORS = 30


class Profile:
    """Runs `torch.profiler` on rank 0. Logs the trace as a file, and the slowest operators as a table.

    Args:
        start: The first iteration to profile, or `None` to wait for a signal.
        iterations: How many to profile.
        signals: Names of signals, such as `SIGUSR2`, after which the next iterations are profiled.
    """

    all_ranks = True  # a rank that did not listen would die of the signal

    @checked
    def __init__(
        self, start: Count | None = 10, iterations: Count = 5, signals: Collection[Any] | str = ()
    ) -> None:
        self._start = start
        self._iterations = iterations
        self._signals = Signals(signals, plugin="profile")
        self._profiler: Any = None
        if not find_place().is_first:
            self._say_where = None  # type: ignore[assignment]

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._is_asked = False
        if run.kind == "fit":
            self._signals.listen(lambda name: setattr(self, "_is_asked", True))

    @hookimpl(specname="on_epoch_start")
    def _begin_if_due(self, run: Run) -> None:
        if run.rank == 0 and self._profiler is None and (self._is_asked or run.iteration + 1 == self._start):
            self._is_asked = False
            self._first = run.iteration + 1
            with keeping_random():  # it imports much
                import torch

                profiler = torch.profiler.profile(acc_events=True)
                profiler.start()
            self._profiler = profiler

    @hookimpl(trylast=True)
    def on_iteration_end(self, run: Run) -> None:
        if self._profiler is not None and run.iteration + 1 >= self._first + self._iterations:
            self._report(run)
        self._begin_if_due(run)

    @hookimpl
    def on_epoch_end(self, run: Run) -> None:
        # Nothing can be logged at the run's end, so a profile ends with any epoch that may be the last.
        may_be_last = run.stop_reason or run.iteration >= (run.total_iterations or 0)
        if self._profiler is not None and may_be_last and run.iteration >= self._first:
            self._report(run)

    @hookimpl(specname="on_artifact")
    def _say_where(self, name: str, path: str) -> None:
        """With a listener, the files are kept even if there is no journal or tracker."""
        if name == _TRACE:
            log.info("profile written", path=path)

    @hookimpl
    def on_run_end(self) -> None:
        self._signals.close()
        if self._profiler is not None:
            self._stop()

    def _stop(self) -> Any:
        profiler = self._profiler
        self._profiler = None
        profiler.stop()
        return profiler

    def _report(self, run: Run) -> None:
        profiler = self._stop()
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, f"trace-{self._first}-{run.iteration}.json")
            profiler.export_chrome_trace(path)
            run.log_file(_TRACE, path, "system")
        operators = [
            {
                "operator": operator.key,
                "calls": operator.count,
                "self_cpu_ms": operator.self_cpu_time_total / 1e3,
                "cpu_ms": operator.cpu_time_total / 1e3,
                "self_device_ms": operator.self_device_time_total / 1e3,
            }
            for operator in profiler.key_averages()
        ]
        operators.sort(key=lambda row: row["self_cpu_ms"] + row["self_device_ms"], reverse=True)
        run.log_table("profile/operators", operators[:_MOST_OPERATORS], "system")
