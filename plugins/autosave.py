"""`autosave`: a checkpoint on a timer, or on a signal."""

from __future__ import annotations

import math
import time
from collections.abc import Collection

from trainhooks import ConfigError, Run, Signals, hookimpl

__all__ = ["Autosave"]


class Autosave:
    """Has the framework save a checkpoint, and lets training go on.

    Args:
        seconds: The longest time between two checkpoints. One that is saved for another reason counts too.
        signals: Names of signals that ask for a checkpoint, such as `SIGUSR1`.
    """

    all_ranks = True

    def __init__(self, seconds: float | None = None, *, signals: Collection[str] | str = ()) -> None:
        if seconds is None and not signals:
            raise ConfigError("autosave needs 'seconds', or 'signals' such as [\"SIGUSR1\"]")
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            raise ConfigError(f"autosave's 'seconds' must be a number above 0, not {seconds!r}")
        self._seconds, self._signals = seconds or math.inf, Signals(signals, plugin="autosave")
        self._due = math.inf

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self.on_checkpoint(run)
        if run.kind == "fit":
            self._signals.listen(lambda name: run.request_checkpoint())

    @hookimpl
    def on_checkpoint(self, run: Run) -> None:
        # One clock for all ranks, or each would ask in turn.
        self._due = time.monotonic() + self._seconds if run.rank == 0 else math.inf

    @hookimpl
    def on_iteration_end(self, run: Run) -> None:
        if time.monotonic() >= self._due:
            run.request_checkpoint()
            self.on_checkpoint(run)

    @hookimpl
    def on_run_end(self) -> None:
        self._signals.close()
