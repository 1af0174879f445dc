"""Stops training cleanly before a scheduler does it by force."""

from __future__ import annotations

import os
import time
from collections.abc import Collection

from trainhooks import ConfigError, Run, Signals, hookimpl

__all__ = ["TimeLimit"]


class TimeLimit:
    """Stops at a wall-time budget or on a signal.

    Args:
        seconds: The budget, from this plugin's first run in this process. Checkpoints do not save it.
        signals: Names of signals that ask for a stop, such as `SIGTERM` or `SIGUSR1`.
    """

    all_ranks = True

    def __init__(self, seconds: float | None = None, *, signals: Collection[str] | str = ()) -> None:
        if seconds is None and not signals:
            raise ConfigError("time-limit needs 'seconds', or 'signals' such as [\"SIGTERM\"]")
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise ConfigError(f"time-limit's 'seconds' must be a number above 0, not {seconds!r}")
        self._seconds = seconds
        self._signals = Signals(signals, plugin="time-limit")
        self._process: int | None = None
        self._deadline = float("inf")

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if self._process != os.getpid():
            self._process = os.getpid()
            self._deadline = time.monotonic() + (self._seconds or float("inf"))
        if run.kind == "fit":
            self._signals.listen(lambda name: run.stop(f"received {name}"))
            self.on_iteration_end(run)

    @hookimpl
    def on_iteration_end(self, run: Run) -> None:
        if time.monotonic() >= self._deadline:
            run.stop(f"time limit of {self._seconds:g} seconds reached")

    @hookimpl
    def on_run_end(self) -> None:
        self._signals.close()
