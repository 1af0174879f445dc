"""`watchdog`: shows where a run hangs."""

from __future__ import annotations

import faulthandler
import os
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from trainhooks import ConfigError, Run, hookimpl
from trainhooks.specs import EVENTS

__all__ = ["Watchdog"]

_PROGRESS = ("epoch_start", "iteration_end", "batch", "eval_start", "eval_end", "checkpoint")
# Setting the timer starts a thread, so it is set at most this often, as a share of `seconds`.
_SLACK = 0.1

_setters: list[Callable[[], None]] = []  # of the watchdog that is on


class Watchdog:
    """Has each rank write the stack of every thread once it has made no progress for some time.

    The timer runs outside Python, so it also fires inside C code or a collective. Training goes on.

    Args:
        seconds: The longest that a batch, or the pause between two, may take.
        directory: Write to a file for each rank in this folder, instead of to stderr.
    """

    all_ranks = True

    def __init__(self, seconds: float = 600.0, *, directory: str | os.PathLike[str] | None = None) -> None:
        if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and 0 < seconds < 1e6):
            raise ConfigError(f"watchdog's 'seconds' must be above 0 and below a million, not {seconds!r}")
        self._seconds, self._directory = seconds, directory
        self._file, self._timeout, self._next_setting = 2, 0.0, 0.0

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if self._directory is not None:
            os.makedirs(self._directory, exist_ok=True)
            self._path = Path(self._directory, f"{run.id[:8]}-rank-{run.rank}.txt").absolute()
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        # Ranks that share a stderr take turns, in the order of their numbers.
        self._timeout = self._seconds * (1 + _SLACK) + 0.2 * (run.rank % 16)
        _setters.append(self._set_timer)
        self._set_timer()

    @hookimpl(tryfirst=True)
    def on_run_end(self) -> None:
        _cancel_timer()
        _setters.remove(self._set_timer)
        file, self._file = self._file, 2
        if self._directory is not None:
            is_empty = not os.fstat(file).st_size
            os.close(file)
            if is_empty:
                self._path.unlink(missing_ok=True)

    def _progressed(self, event: str) -> None:
        if monotonic() >= self._next_setting:
            self._set_timer()

    def _set_timer(self) -> None:
        faulthandler.dump_traceback_later(self._timeout, file=self._file)
        self._next_setting = monotonic() + self._seconds * _SLACK


def _cancel_timer() -> None:
    if _setters:
        faulthandler.cancel_dump_traceback_later()


def _set_timer_again() -> None:
    if _setters:
        _setters[-1]()


for _event in _PROGRESS:
    setattr(Watchdog, f"_at_{_event}", EVENTS[_event].method(Watchdog._progressed, []))

# A child that inherits a running timer has no thread for it, and would wait for that forever at its exit.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_cancel_timer, after_in_parent=_set_timer_again, after_in_child=_setters.clear)
