"""One helper at a time delivers a journal. A newer one takes over from one that has outlived its run."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

import filelock

from .._journal.lineage import Entry
from .._journal.liveness import is_alive

_POLL_SECONDS = 0.3
# Locks do not reach other machines on every file system, so a journal from there is first watched for growth.
_WATCH_SECONDS = 2.0


class Claims:
    """The journals that this helper delivers. A journal's own file is shared, so its lock is another."""

    def __init__(self) -> None:
        self._locks: dict[str, filelock.BaseFileLock] = {}

    def take(self, journal: str, seconds: float = 0.0) -> bool:
        # A lock that is only a file would outlast a killed helper, and keep every later one out.
        lock = filelock.FileLock(f"{journal}.lock", thread_local=False, fallback_to_soft=False)
        try:
            lock.acquire(seconds)
        except filelock.Timeout:
            return False
        except (OSError, NotImplementedError):  # a file system without locks
            pass
        self._locks[journal] = lock
        return True

    def take_over(self, run: Entry) -> bool:
        """Wait for an earlier run's journal. False if that run is still going, and so has its own helper."""
        size = os.path.getsize(run.path)
        is_open = run.last["event"] != "run_end"
        if is_open and is_alive(run.start["process"]) is None:
            time.sleep(_WATCH_SECONDS)
        while not (is_open and is_alive(run.start["process"])) and os.path.getsize(run.path) == size:
            if self.take(run.path, _POLL_SECONDS):
                return True
            _request(run.path).touch()
        return False

    def were_requested(self) -> bool:
        """Whether a newer helper has asked for one of them since the last call."""
        requests = [_request(journal) for journal in list(self._locks) if _request(journal).exists()]
        for request in requests:
            request.unlink(missing_ok=True)
        return bool(requests)

    def release(self, journal: str) -> None:
        for leftover in (_request(journal), f"{journal}.lock"):
            with contextlib.suppress(OSError):
                os.remove(leftover)
        self._locks.pop(journal).release()


def _request(journal: str) -> Path:
    return Path(f"{journal}.wanted")
