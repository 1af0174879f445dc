"""The file under a journal: it takes whole lines, and waits out a full disk."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from io import FileIO
from pathlib import Path

from .._runtime.run import Run
from .format import MAX_LINE_BYTES

# How much waits in memory while the disk refuses it. Beyond that, iterations and metrics are lost.
MAX_BACKLOG_BYTES = 16 << 20


class JournalFile:
    """An unbuffered file of lines. What the disk refuses is kept and tried again, so no line is left torn."""

    def __init__(self, directory: str, run: Run) -> None:
        self.lines = self.lost = 0
        self._backlog = bytearray()
        os.makedirs(directory, exist_ok=True)
        seconds, milliseconds = divmod(int(run.time * 1000), 1000)
        moment = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}{milliseconds:03}"
        for copy in itertools.count(1):
            name = f"{moment}-{run.kind}-{run.id[:8]}{f'-{copy}' if copy > 1 else ''}.jsonl"
            self.path = Path(os.path.abspath(directory), name)
            with contextlib.suppress(FileExistsError):
                self._io = FileIO(self.path, "x")
                break

    def append(self, data: bytes, *, expendable: bool) -> None:
        if len(data) > MAX_LINE_BYTES:
            raise ValueError("this event is left out of the journal: it is larger than the limit of 16 MiB")
        if self._backlog:
            if expendable and len(self._backlog) > MAX_BACKLOG_BYTES:
                self.lost += 1
                self._write_backlog()
                return
        else:
            try:
                written = self._io.write(data)
            except OSError:
                written = 0
            if written == len(data):
                self.lines += 1
                return
            data = data[written:]
        self.lines += 1
        self._backlog += data
        self._write_backlog()

    def _write_backlog(self) -> None:
        try:
            while self._backlog:
                del self._backlog[: self._io.write(self._backlog)]
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: {self.path} lacks its latest events. Make room before the run ends",
            ) from None

    def sync(self) -> None:
        os.fsync(self._io.fileno())
        # A new file's name is part of its directory. Not every system can sync one.
        with contextlib.suppress(OSError):
            directory = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)

    def close(self) -> None:
        self._io.close()
