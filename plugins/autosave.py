"""`autosave`: a checkpoint on a timer, or on a signal."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Collection

from trainhooks import Run, Signals, hookimpl
from trainhooks.support import Positive, checked

__all__ = ["Autosave"]

_CLUSTER_SECONDS = 15 * 60
_CLUSTER_SIGNALS = ("SIGUSR1",) if os.name == "posix" else ()


class Autosave:
    """Has the framework save a checkpoint, and lets training go on.

    Without any option, it asks every 15 minutes and on SIGUSR1.

    Args:
        seconds: The longest time between two checkpoints. One that is saved for another reason counts too.
        signals: Names of signals that ask for a checkpoint, such as `SIGUSR1`.
    """

    all_ranks = True

    @checked
    def __init__(
        self, seconds: Positive | None = None, *, signals: Collection[str] | str | None = None
    ) -> None:
        if seconds is None and signals is None:
            seconds = _CLUSTER_SECONDS
            signals = _CLUSTER_SIGNALS
        self._seconds = seconds or math.inf
        self._signals = Signals(signals or (), plugin="autosave")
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
