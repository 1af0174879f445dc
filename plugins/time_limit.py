"""Stops training cleanly before a scheduler does it by force."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Collection

from trainhooks import Run, Signals, hookimpl
from trainhooks.support import Positive, checked

__all__ = ["TimeLimit"]

# A scheduler sends the first before it kills a job, and the second as a warning if it is asked to.
_CLUSTER_SIGNALS = ("SIGTERM", "SIGUSR1") if os.name == "posix" else ("SIGTERM",)


class TimeLimit:
    """Stops at a wall-time budget or on a signal. Without any option, it stops on SIGTERM and SIGUSR1.

    Args:
        seconds: The budget, from this plugin's first run in this process. Checkpoints do not save it.
        signals: Names of signals that ask for a stop.
    """

    all_ranks = True

    @checked
    def __init__(
        self, seconds: Positive | None = None, *, signals: Collection[str] | str | None = None
    ) -> None:
        is_unconfigured = seconds is None and signals is None
        self._seconds = seconds or math.inf
        self._signals = Signals(_CLUSTER_SIGNALS if is_unconfigured else signals or (), plugin="time-limit")
        self._process: int | None = None
        self._deadline = math.inf

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if self._process != os.getpid():
            self._process = os.getpid()
            self._deadline = time.monotonic() + self._seconds
        if run.kind == "fit":
            self._signals.listen(lambda name: run.stop(f"received {name}"))
            self.on_iteration_end(run)

    @hookimpl
    def on_iteration_end(self, run: Run) -> None:
        if time.monotonic() >= self._deadline:
            run.stop(f"time limit of {self._seconds:g} seconds reached", requeue=True)

    @hookimpl
    def on_run_end(self) -> None:
        self._signals.close()
