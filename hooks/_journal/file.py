"""The file under a run's journals: it takes whole lines, waits out a full disk and outlives its folder."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from io import FileIO
from pathlib import Path

from .._runtime.run import Run
from .._values.logging import get_logger
from . import artifacts
from .format import MAX_LINE_BYTES

# How much waits in memory while the disk refuses it. Beyond that, iterations and metrics are lost.
MAX_BACKLOG_BYTES = 16 << 20
# A full disk has no room for a word in the journal, but it has for an empty file that is named so.
_LOST = ".lost-"

log = get_logger("trainhooks")


class JournalFile:
    """An unbuffered file of lines. What the disk refuses is kept and tried again, so no line is left torn.

    `paths` are hard links to it, one for each plugin, so that an event is written once for them all.
    """

    _io: FileIO

    def __init__(self, directory: str, run: Run) -> None:
        self.lines = 0
        self.lost = 0
        self.paths: list[Path] = []
        self._backlog = bytearray()
        seconds, milliseconds = divmod(int(run.time * 1000), 1000)
        moment = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}{milliseconds:03}"
        self._stem = f"{moment}-{run.kind}-{run.id[:8]}"
        self.artifact_folder = f"{self._stem}.artifacts"
        self._add_path(directory, self._create)

    @property
    def closed(self) -> bool:
        return self._io.closed

    def link(self, directory: str) -> bool:
        """Give the file a name in `directory` too, unless that is on another file system."""
        with contextlib.suppress(OSError):
            self._add_path(directory, lambda path: os.link(self.paths[0], path))
            return True
        return False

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

    def add_artifact(self, source: Path) -> str:
        """Put a file beside every journal, and return its path from there."""
        stored = f"{self.artifact_folder}/{source.parent.name}/{source.name}"
        for path in self.paths:
            artifacts.place(source, path.parent / stored)
        return stored

    def restore_if_gone(self) -> None:
        """Write the file again if it has lost a name. The open descriptor still has all of it."""
        gone = [path for path in self.paths if not path.exists()]
        if not gone:
            return
        for path in gone:
            path.parent.mkdir(parents=True, exist_ok=True)
        fresh = Path(f"{gone[0]}.new")
        try:
            with open(self._io.fileno(), "rb", closefd=False) as old, open(fresh, "wb") as new:
                old.seek(0)
                shutil.copyfileobj(old, new, 1 << 20)
            previous, self._io = self._io, FileIO(fresh, "a+")
        except OSError as error:
            fresh.unlink(missing_ok=True)
            self._io.seek(0, os.SEEK_END)
            raise OSError(error.errno, f"{gone[0]} is gone, and cannot be written again: {error}") from None
        previous.close()
        for path in self.paths:
            if path != gone[0]:
                os.link(fresh, f"{path}.new")
                os.replace(f"{path}.new", path)
        fresh.replace(gone[0])
        log.warning(
            "a journal was deleted or moved in mid-run. It is written again in full, without its artifacts",
            paths=", ".join(map(str, gone)),
        )

    def sync(self) -> None:
        os.fsync(self._io.fileno())
        for folder in {path.parent for path in self.paths}:
            # A new file's name is part of its directory. Not every system can sync one.
            with contextlib.suppress(OSError):
                directory = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(directory)
                finally:
                    os.close(directory)

    def close(self) -> None:
        self._io.close()

    def give_up_backlog(self) -> None:
        """At the end: count what the disk still refuses, and try to keep it on another."""
        if not self._backlog:
            return
        self.lost += self._backlog.count(b"\n")
        for path in self.paths:
            with contextlib.suppress(OSError):
                Path(f"{path}{_LOST}{self.lost}").touch()
        rescue = ""
        with contextlib.suppress(OSError):
            descriptor, tail = tempfile.mkstemp(prefix=f"{self._stem}-", suffix=".tail")
            try:
                with open(descriptor, "wb") as file:
                    file.write(self._backlog)
                rescue = (
                    f". Those that waited in memory are in {tail}: make room, and append it to the journal"
                )
            finally:
                if not rescue:
                    os.remove(tail)
        self._backlog.clear()
        log.error(f"the disk is still full, so {self.paths[0]} lacks {self.lost:,} events{rescue}")

    def _create(self, path: Path) -> None:
        self._io = FileIO(path, "x+")

    def _add_path(self, directory: str, make: Callable[[Path], None]) -> None:
        os.makedirs(directory, exist_ok=True)
        for copy in itertools.count(1):
            path = Path(os.path.abspath(directory), f"{self._stem}{f'-{copy}' if copy > 1 else ''}.jsonl")
            with contextlib.suppress(FileExistsError):
                make(path)
                self.paths.append(path)
                return

    def _write_backlog(self) -> None:
        try:
            while self._backlog:
                del self._backlog[: self._io.write(self._backlog)]
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: {self.paths[0]} lacks its latest events. Make room before the run ends",
            ) from None


def lost_at_the_end(journal: str) -> int:
    """How many events a journal without an end lacks, if its run ended on a full disk."""
    counts = [path.rpartition(_LOST)[2] for path in glob.glob(f"{glob.escape(journal)}{_LOST}*")]
    return max((int(count) for count in counts if count.isdecimal()), default=0)
