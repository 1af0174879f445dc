"""What the steps of a stream have in common, so that each can be built on any other."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import pyarrow as pa

from ._state import Bookmark

S = TypeVar("S")  # a source's rows: the kind of step that all others end in


class Chunk(NamedTuple):
    table: pa.Table
    row: int  # the number of its first row in the pass
    bookmark: Bookmark  # leads to this chunk or to an earlier one


Chunks = Generator[Chunk, None, None]

_NO_ROWS = pa.table({})


class Tally(NamedTuple):
    """What has been taken from one source."""

    rows: int
    passes: float


class Step(Protocol[S]):
    """Numbered rows, the same in every process. A stream cuts those of its last step into batches."""

    @property
    def identity(self) -> str:
        """Stands for the data that goes in."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """Whatever else decides the rows and their order."""

    @property
    def rows(self) -> int | None:
        """The rows in a pass, if that is certain."""

    @property
    def endless(self) -> bool: ...

    @property
    def sources(self) -> list[S]: ...

    def over(self, sources: Iterator[S]) -> Step[S]:
        """The same step over other sources. It draws one in place of each of its own."""

    def read(self, pass_index: int, start: int = 0, bookmark: Bookmark = None) -> Chunks:
        """The rows of a pass from `start` on. `bookmark` is that of a chunk at or before there."""

    def tally(self, pass_index: int, row: int, bookmark: Bookmark, shares: int) -> list[Tally]:
        """What each source has given before `row`, where this step reads one of so many shares of it."""


class Cursor:
    """Hands out the rows of some chunks in any portions."""

    def __init__(self, chunks: Chunks, bookmark: Bookmark = None) -> None:
        self._chunks, self._taken = chunks, 0
        self._table = _NO_ROWS
        self.bookmark = bookmark  # leads to the next row, or to an earlier one

    def ready(self) -> int:
        """The rows that are at hand, after reading on if there were none. 0 is the end."""
        if self._taken == self._table.num_rows:
            self._table, self._taken = _NO_ROWS, 0  # lets go of a window before the next is made
            if chunk := next(self._chunks, None):
                self._table, _, self.bookmark = chunk
        return int(self._table.num_rows - self._taken)

    def take(self, count: int) -> list[pa.Table]:
        tables = []
        while count and (size := min(count, self.ready())):
            tables.append(self.take_ready(size))
            count -= size
        return tables

    def take_ready(self, count: int) -> pa.Table:
        self._taken += count
        return self._table.slice(self._taken - count, count)

    def close(self) -> None:
        self._chunks.close()
