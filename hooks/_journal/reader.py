"""The one iterator of a journal's records. It checks each, and works while the file is being written."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator
from typing import Self

from .._values.errors import JournalError
from . import artifacts
from .format import MAX_LINE_BYTES, OPENING, NewerVersion, Record, SeriesKey, decode, without

NO_LIMIT = 2**63
_SEEK_BYTES = 1 << 16
_ITERATION_END = re.compile(rb'\n\{"event":"iteration_end","time":[\d.]+,"iteration":(\d{1,18}),')


class JournalReader:
    """`line` and `offset` tell how many lines and bytes have been read.

    Args:
        until: The last iteration to read.
        repeated: The series whose points at that iteration are left out, since a later run has them.
        audience: The relay that reads. Lines that are for another relay's helper are left out.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        until: int = NO_LIMIT,
        repeated: Collection[SeriesKey] = (),
        *,
        audience: str | None = None,
    ) -> None:
        self.path = os.fspath(path)
        self.until = until
        self.line = 0
        self.offset = 0
        self.is_past_limit = False
        self.damage: JournalError | None = None  # the first that `skipping_damage` passed over
        self._repeated = repeated
        self._audiences = None, audience
        self._last_event: str | None = None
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

    def read(self, *, growing: bool = False) -> Record | None:
        """The next record, or `None` if there is no whole one. Of a growing file, there may be later."""
        while not self.is_past_limit and (raw := self._file.readline(MAX_LINE_BYTES + 1)):
            is_whole = raw.endswith(b"\n")
            if growing and not is_whole and len(raw) <= MAX_LINE_BYTES:
                self._file.seek(self.offset)
                break
            self.offset += len(raw)
            record = self.check(raw, self.line + 1)
            if record or not is_whole:  # the rest of a line that is being written is no line
                return record
        return None

    def read_start(self) -> Record:
        start = self.read()
        if start is None:
            raise JournalError(f"{self.path} holds no whole event: its run ended before it began")
        return start

    def skipping_damage(self, *, growing: bool = False) -> Iterator[Record]:
        """The records to come, for a caller that has nobody to mend a damaged line."""
        while True:
            try:
                while record := self.read(growing=growing):
                    yield record
                return
            except JournalError as error:
                self.damage = self.damage or error

    def skip_to(self, line: int) -> Iterator[Record]:
        """Passes over lines, but for those that may say something of all that follow."""
        while self.line < line and (raw := self._file.readline(MAX_LINE_BYTES + 1)):
            self.line += 1
            self.offset += len(raw)
            if b'"total_iterations"' in raw:
                with contextlib.suppress(ValueError):
                    yield decode(raw)

    def jump_to(self, iteration: int) -> None:
        """Go on from a line shortly before this iteration. `line` and `offset` no longer count."""
        offsets = range(self.offset - 1, os.fstat(self._file.fileno()).st_size, _SEEK_BYTES)
        first_too_far = bisect_left(offsets, iteration, key=self._iteration_after)
        self._file.seek(offsets[max(first_too_far - 1, 0)])
        self._file.readline(MAX_LINE_BYTES)

    def reopen_if_replaced(self) -> None:
        """A journal that was deleted in mid-run is written again, as a new file with the same beginning."""
        with contextlib.suppress(OSError):
            if not os.path.samestat(os.stat(self.path), os.fstat(self._file.fileno())):
                fresh = open(self.path, "rb")  # noqa: SIM115
                self._file.close()
                self._file = fresh
                fresh.seek(self.offset)

    def raw_lines(self) -> Iterator[bytes]:
        """The lines to come, unchecked, for a caller that passes the uncommon ones to `check`."""
        return iter(functools.partial(self._file.readline, MAX_LINE_BYTES + 1), b"")

    def check(self, raw: bytes, line: int) -> Record | None:
        """A line's record, checked against those before it. `None` for a line that is to be left out."""
        self.line = line
        record = self._decode(raw)
        if record is None:
            return None
        is_start = record["event"] == "run_start"
        if self._last_event == "run_end" or (is_start and self._last_event):
            raise self._damage("it belongs to a second run", "Keep each run in a file of its own.")
        if not (is_start or self._last_event):
            raise self._damage("it is not a run_start event")
        self._last_event = record["event"]
        self.is_past_limit = record["iteration"] > self.until and not is_start
        if self.is_past_limit or record["for"] not in self._audiences:
            return None
        return without(record, self._repeated) if record["iteration"] == self.until else record

    def _decode(self, raw: bytes) -> Record | None:
        is_whole = raw.endswith(b"\n")
        if len(raw) > MAX_LINE_BYTES:
            raise self._damage("it is longer than 16 MiB, the limit for one event")
        if raw.isspace():
            return None
        if not is_whole and b"\r" in raw.rstrip():
            raise self._damage("it ends in a bare carriage return", "Save the file with LF line ends.")
        try:
            record = decode(raw)
            if record["event"] == "artifact":
                record["path"] = artifacts.resolve(self.path, record["path"])
        except NewerVersion as error:
            raise self._damage(str(error), "Upgrade trainhooks.") from None
        except ValueError as error:
            # The writer was killed in mid-line. A file of another kind must not pass for that.
            is_journal = self._last_event or OPENING.startswith(raw[: len(OPENING)])
            if is_whole or not is_journal or self._last_event == "run_end":
                raise self._damage(str(error)) from None
            return None
        return record

    def _iteration_after(self, offset: int) -> int:
        self._file.seek(offset)
        found = _ITERATION_END.search(self._file.read(_SEEK_BYTES))
        return int(found[1]) if found else NO_LIMIT

    def _damage(self, cause: str, fix: str | None = None) -> JournalError:
        usual_fix = "Mend or remove that line." if self._last_event else "Is this a trainhooks journal?"
        return JournalError(f"{self.path}, line {self.line}: {cause}. {fix or usual_fix}")
