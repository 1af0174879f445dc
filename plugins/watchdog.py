"""`watchdog`: shows where a run hangs."""

from __future__ import annotations

import faulthandler
import os
import threading
from pathlib import Path
from time import monotonic
from typing import Annotated

from trainhooks import Run, hookimpl
from trainhooks.specs import EVENTS
from trainhooks.support import Rule, checked

__all__ = ["Watchdog"]

_Seconds = Annotated[float, Rule(lambda seconds: 0 < seconds < 1e6, "above 0 and below a million")]

_PROGRESS = ("epoch_start", "iteration_end", "batch", "eval_start", "eval_end", "checkpoint")
_STDERR = 2
# A thread that has not run for this long is not just waiting for its turn.
_LOCKED_OUT_SECONDS = 5.0


class Watchdog:
    """Has each rank write the stack of every thread once it has made no progress for some time.

    Training goes on.

    Args:
        seconds: The longest that a batch, or the pause between two, may take.
        directory: Write to a file for each rank in this folder, instead of to stderr.
    """

    all_ranks = True

    @checked
    def __init__(self, seconds: _Seconds = 600.0, *, directory: str | os.PathLike[str] | None = None) -> None:
        self._seconds = seconds
        self._directory = directory

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        path = None
        if self._directory is not None:
            os.makedirs(self._directory, exist_ok=True)
            path = Path(self._directory, f"{run.id[:8]}-rank-{run.rank}.txt").absolute()
        # Ranks that share a stderr take turns, in the order of their numbers.
        self._watch = _Watch(self._seconds + 0.2 * (run.rank % 16), path)

    @hookimpl(tryfirst=True)
    def on_run_end(self) -> None:
        vars(self).pop("_watch").close()

    def _progressed(self, event: str) -> None:
        self._watch.progressed_at = monotonic()


for _event in _PROGRESS:
    setattr(Watchdog, f"_at_{_event}", EVENTS[_event].method(Watchdog._progressed, []))


class _Watch:
    """A thread that writes the stacks, which is safe since it holds the interpreter's lock meanwhile.

    faulthandler's timer reads stacks without that lock, and can crash if one changes. So the thread keeps
    putting the timer off. It fires only if C code never lets go of the lock, and then no stack changes.
    """

    def __init__(self, seconds: float, path: Path | None) -> None:
        self.progressed_at = monotonic()
        self._seconds = seconds
        self._path = path
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644) if path else _STDERR
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, name="trainhooks-watchdog", daemon=True)
        _watches.append(self)
        _put_timer_off()
        self._thread.start()

    def set_timer(self) -> None:
        faulthandler.dump_traceback_later(max(1.1 * self._seconds, _LOCKED_OUT_SECONDS), file=self._file)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        _watches.remove(self)
        _put_timer_off()
        if self._path:
            is_empty = not os.fstat(self._file).st_size
            os.close(self._file)
            if is_empty:
                self._path.unlink(missing_ok=True)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()  # a loader's spawned worker may be sent the whole trainer

    def _keep_watch(self) -> None:
        reported = None
        while not self._closed.wait(self._seconds / 20):
            _put_timer_off()
            since = self.progressed_at
            if since != reported and monotonic() - since >= self._seconds:
                reported = since
                os.write(self._file, f"Timeout (no progress for {self._seconds:g} seconds)!\n".encode())
                faulthandler.dump_traceback(self._file)


_watches: list[_Watch] = []
_timer_lock = threading.RLock()


def _put_timer_off() -> None:
    with _timer_lock:
        if _watches:
            _watches[-1].set_timer()
        else:
            faulthandler.cancel_dump_traceback_later()


# A child that inherits a running timer has no thread for it, and would wait for that forever at its exit.
def _before_fork() -> None:
    _timer_lock.acquire()
    if _watches:
        faulthandler.cancel_dump_traceback_later()


def _after_fork_in_parent() -> None:
    if _watches:
        _put_timer_off()
    _timer_lock.release()


def _after_fork_in_child() -> None:
    _watches.clear()
    _timer_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
    )
