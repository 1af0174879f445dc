"""What the steps of a stream have in common, so that each can be built on any other."""

from collections.abc import Generator, Iterator
from typing import NamedTuple, Protocol, TypeVar

import pyarrow as pa

from .._state import Bookmark, Signature
from .._tables import Slice

S = TypeVar("S")  # a source's rows: the kind of step that all others end in


class Chunk(NamedTuple):
    table: pa.Table
    row: int  # the number of its first row in the pass
    bookmark: Bookmark  # leads to this chunk or to an earlier one, or is a function that gives one for a row

    def bookmark_at(self, row: int) -> Bookmark:
        return self.bookmark(row) if callable(self.bookmark) else self.bookmark


Chunks = Generator[Chunk, None, None]
Tally = tuple[int, float]  # the rows that have been taken from one source, and the passes that they make

_NO_ROWS = Chunk(pa.table({}), 0, None)


class Step(Protocol[S]):
    """Numbered rows, the same in every process. A stream cuts those of its last step into batches."""

    @property
    def signature(self) -> Signature:
        """The data that goes in, and whatever else decides the rows and their order."""

    @property
    def endless(self) -> bool: ...

    @property
    def sources(self) -> list[S]: ...

    def over(self, sources: Iterator[S]) -> "Step[S]":
        """The same step over other sources. It draws one in place of each of its own."""

    def read(self, pass_index: int, start: int = 0, bookmark: Bookmark = None) -> Chunks:
        """The rows of a pass from `start` on. `bookmark` is that of a row at or before there."""

    def tally(self, pass_index: int, row: int, bookmark: Bookmark, shares: int) -> list[Tally]:
        """What each source has given before `row`, where this step reads one of so many shares of it."""


class Cursor:
    """Hands out the rows of some chunks in any portions."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._chunk = _NO_ROWS
        self._taken = 0
        self.close = chunks.close

    def ready(self) -> int:
        """The rows that are at hand, after reading on if there were none. 0 is the end."""
        if self._taken == self._chunk.table.num_rows:
            self._chunk = _NO_ROWS  # lets go of a window before the next is made
            self._chunk = next(self._chunks, _NO_ROWS)
            self._taken = 0
        return int(self._chunk.table.num_rows - self._taken)

    def bookmark(self) -> Bookmark:
        """Leads to the next row, or to an earlier one."""
        self.ready()
        return self._chunk.bookmark_at(self._chunk.row + self._taken)

    def place(self) -> tuple[Bookmark, int] | None:
        """The last chunk's bookmark and the next row's number, without reading on. None at the end."""
        return None if self._chunk is _NO_ROWS else (self._chunk.bookmark, self._chunk.row + self._taken)

    def take(self, count: int) -> list[Slice]:
        """Fewer rows only at the end."""
        slices = []
        while count and (size := min(count, self.ready())):
            slices.append(Slice(self._chunk.table, self._taken, size))
            self._taken += size
            count -= size
        return slices
