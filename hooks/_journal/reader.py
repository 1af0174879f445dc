"""Reads a journal one checked record at a time, also while it is being written."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Self

from .._values.errors import JournalError
from . import artifacts
from .format import MAX_LINE_BYTES, OPENING, NewerVersion, Record, decode


class JournalReader:
    """`line` and `offset` tell how many lines and bytes have been read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.line = self.offset = 0
        self._started = self._ended = False
        try:
            self._file = open(self.path, "rb", buffering=1 << 17)  # noqa: SIM115
        except OSError as error:
            raise JournalError(
                f"{self.path} cannot be read ({error.strerror}): give the path of a .jsonl journal"
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[Record]:
        return iter(self.read, None)

    def fileno(self) -> int:
        return self._file.fileno()

    def read(self, *, growing: bool = False) -> Record | None:
        """The next record, or `None` if there is no whole one. Of a growing file, there may be later."""
        while raw := self._file.readline(MAX_LINE_BYTES + 1):
            if growing and not raw.endswith(b"\n") and len(raw) <= MAX_LINE_BYTES:
                self._file.seek(self.offset)
                break
            record = self.check(raw, self.line + 1)
            self.offset += len(raw)
            if record or not raw.endswith(b"\n"):  # the rest of a line in the writing is no line
                return record
        return None

    def skip_to(self, line: int) -> Iterator[Record]:
        """Passes over lines, but for those that may say something of all that follow."""
        while self.line < line and (raw := self._file.readline(MAX_LINE_BYTES + 1)):
            self.line += 1
            self.offset += len(raw)
            if b'"total_iterations"' in raw:
                yield self.decode(raw, self.line)

    def reopen_if_replaced(self) -> None:
        """A journal that was deleted in mid-run is written again, as a new file with the same beginning."""
        with contextlib.suppress(OSError):
            if not os.path.samestat(os.stat(self.path), os.fstat(self.fileno())):
                old, self._file = self._file, open(self.path, "rb")  # noqa: SIM115
                self._file.seek(self.offset)
                old.close()

    def raw_lines(self) -> Iterator[bytes]:
        """The lines to come, unchecked, for a caller that passes the uncommon ones to `check`."""
        return iter(functools.partial(self._file.readline, MAX_LINE_BYTES + 1), b"")

    def decode(self, raw: bytes, line: int) -> Record:
        """A line by itself, wherever it stands."""
        self.line = line
        try:
            record = decode(raw)
            if record["event"] == "artifact":
                record["path"] = artifacts.resolve(self.path, record["path"])
        except NewerVersion as error:
            raise self._damage(str(error), "Upgrade trainhooks.") from None
        except ValueError as error:
            raise self._damage(str(error)) from None
        return record

    def check(self, raw: bytes, line: int) -> Record | None:
        """A line's record, checked against those before it. `None` for a blank or a torn one."""
        self.line, whole = line, raw.endswith(b"\n")
        if len(raw) > MAX_LINE_BYTES:
            raise self._damage("it is longer than 16 MiB, the limit for one event")
        if raw.isspace():
            return None
        if not whole and b"\r" in raw.rstrip():
            raise self._damage("it ends in a bare carriage return", "Save the file with LF line ends.")
        try:
            record = self.decode(raw, line)
        except JournalError:
            # The writer was killed in mid-line. A file of another kind must not pass for that.
            torn = not whole and (self._started or OPENING.startswith(raw[: len(OPENING)]))
            if torn and not self._ended:
                return None
            raise
        is_start = record["event"] == "run_start"
        if self._ended or (is_start and self._started):
            raise self._damage("it belongs to a second run", "Keep each run in a file of its own.")
        if not (is_start or self._started):
            raise self._damage("it is not a run_start event")
        self._started, self._ended = True, record["event"] == "run_end"
        return record

    def _damage(self, cause: str, fix: str | None = None) -> JournalError:
        if fix is None:
            fix = "Mend or remove that line." if self._started else "Is this a trainhooks journal?"
        return JournalError(f"{self.path}, line {self.line}: {cause}. {fix}")
