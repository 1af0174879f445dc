"""Stops training cleanly before a scheduler does it by force."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Collection
from typing import Any

from trainhooks import ConfigError, Run, get_logger, hookimpl

__all__ = ["TimeLimit"]

log = get_logger(__name__)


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
        self._signals = {_signal_named(name) for name in ([signals] if isinstance(signals, str) else signals)}
        self._process: int | None = None
        self._deadline = float("inf")
        self._run: Run | None = None
        self._earlier_handlers: dict[signal.Signals, Any] = {}

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if self._process != os.getpid():
            self._process = os.getpid()
            self._deadline = time.monotonic() + (self._seconds or float("inf"))
        if run.kind != "fit":
            return
        self._run = run
        if threading.current_thread() is threading.main_thread():
            self._earlier_handlers = {
                number: signal.signal(number, self._signalled) for number in self._signals
            }
        elif self._signals:
            log.warning("time-limit cannot hear signals: training is not on the main thread")
        self.on_iteration_end(run)

    @hookimpl
    def on_iteration_end(self, run: Run) -> None:
        if time.monotonic() >= self._deadline:
            run.stop(f"time limit of {self._seconds:g} seconds reached")

    @hookimpl
    def on_run_end(self) -> None:
        self._run = None
        while self._earlier_handlers:
            number, handler = self._earlier_handlers.popitem()
            if signal.getsignal(number) == self._signalled:  # a framework may have put its own back already
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _signalled(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:  # a forked child inherited this handler, and has no run to stop
            self.on_run_end()
            signal.raise_signal(number)
        elif self._run:
            self._run.stop(f"received {signal.Signals(number).name}")


def _signal_named(name: str | int) -> signal.Signals:
    choices = {found.name: found for found in signal.Signals if found.name not in ("SIGKILL", "SIGSTOP")}
    text = name.name if isinstance(name, signal.Signals) else str(name).upper()
    number = choices.get(f"SIG{text.removeprefix('SIG')}")
    if number is None:
        raise ConfigError(
            f"time-limit cannot catch a signal named {name!r}. Use one like SIGTERM or SIGUSR1."
        )
    return number
