"""The step that draws rows from several others by weight, without end."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ._order import SourceRows
from ._state import Bookmark, as_count, digest, refusing_damage
from ._step import Chunk, Chunks, Cursor, Step, Tally
from ._tables import concat, take_rows

CHUNK_ROWS = 1024

Indices = np.typing.NDArray[np.int64]


class _Mark(NamedTuple):
    """Where one part stands. A mix's bookmark is a list of these."""

    pass_index: int = 0
    earlier: int = 0  # the rows of its earlier passes
    row: int = 0  # in this pass
    inner: Bookmark = None  # leads to that row


@dataclass(frozen=True)
class Mix:
    parts: tuple[Step[SourceRows], ...]
    weights: tuple[float, ...]  # they add up to 1
    seed: int

    rows = None
    endless = True

    @property
    def identity(self) -> str:
        return digest(*(part.identity for part in self.parts))

    @property
    def settings(self) -> dict[str, Any]:
        settings = {"weights": list(self.weights), "seed": self.seed}
        for at, part in enumerate(self.parts):
            settings |= {f"streams[{at}].{name}": value for name, value in part.settings.items()}
        return settings

    @property
    def sources(self) -> list[SourceRows]:
        return [source for part in self.parts for source in part.sources]

    def over(self, sources: Iterator[SourceRows]) -> Mix:
        return replace(self, parts=tuple(part.over(sources) for part in self.parts))

    def read(self, pass_index: int, start: int = 0, bookmark: Bookmark = None) -> Chunks:
        with ExitStack() as stack:
            cursors = [
                stack.enter_context(closing(Cursor(_repeated(part, taken, mark))))
                for part, taken, mark in self._places(start, bookmark)
            ]
            while True:
                _, turns = self._turns(start, start + CHUNK_ROWS)
                while len(turns):
                    # Only rows that are at hand, so that a chunk is never larger than its parts' chunks.
                    parts = [(np.flatnonzero(turns == at), cursor) for at, cursor in enumerate(cursors)]
                    beyond = [own[cursor.ready() :] for own, cursor in parts]
                    size = int(min((own[0] for own in beyond if len(own)), default=len(turns)))
                    marks = [cursor.bookmark for cursor in cursors]
                    table = concat([cursor.take_ready(int(own.searchsorted(size))) for own, cursor in parts])
                    order = np.argsort(np.argsort(turns[:size], kind="stable"))
                    yield Chunk(take_rows(table, order), start, marks)
                    start, turns = start + size, turns[size:]

    def tally(self, pass_index: int, row: int, bookmark: Bookmark, shares: int) -> list[Tally]:
        tallies = []
        for part, taken, mark in self._places(row, bookmark):
            found = part.tally(mark.pass_index, taken - mark.earlier, mark.inner, shares)
            if not part.endless:
                found = [Tally(taken, taken * shares / part.rows if part.rows else found[0].passes)]
            tallies += found
        return tallies

    def _places(self, row: int, bookmark: Bookmark) -> list[tuple[Step[SourceRows], int, _Mark]]:
        """Each part, the rows that it has given before `row`, and its bookmark."""
        taken = self._turns(row, row)[0].tolist()
        with refusing_damage():
            saved = bookmark or [_Mark()] * len(self.parts)
            marks = [
                _Mark(as_count(at), as_count(before), as_count(row), own) for at, before, row, own in saved
            ]
            return list(zip(self.parts, taken, marks, strict=True))

    def _turns(self, start: int, stop: int) -> tuple[Indices, Indices]:
        """The rows that each part has given before `start`, and whose turn each row up to `stop` is.

        A part's row k is due at a random time between k / weight and (k + 1) / weight, and rows go in
        the order of their times. So the shares are exact wherever they come to whole numbers of rows.
        """
        slack, share = len(self.parts) + 1, self.sources[0].share
        firsts, times = [], []
        for at, weight in enumerate(self.weights):
            firsts.append(int(max(start - slack, 0) * weight))
            rows = np.arange(firsts[-1], int((stop + slack) * weight) + 1, dtype=np.uint64)
            times.append((rows + _jitter(rows, digest(self.seed, share, at))) / weight)
        owners = np.repeat(np.arange(len(times)), [len(own) for own in times])
        turns = owners[np.argsort(np.concatenate(times), kind="stable")]
        first = start - sum(firsts)
        return firsts + np.bincount(turns[:first], minlength=len(times)), turns[first : first + stop - start]


def _jitter(rows: np.typing.NDArray[np.uint64], key: str) -> np.typing.NDArray[np.float64]:
    """A number between 0 and 1 for each row. It is a hash (SplitMix64), so any row can be looked up."""
    mixed = rows * np.uint64(0x9E3779B97F4A7C15) + np.uint64(int(key[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return ((mixed >> np.uint64(56)) + 0.5) / 256


def _repeated(part: Step[SourceRows], start: int, mark: _Mark) -> Chunks:
    """The part's passes, one after another, from a row that is counted through all of them."""
    source, empty = part.sources[0], 0
    while True:
        # From the bookmark on, and not from `start`, which may lie past the end of this pass.
        end = mark.earlier + mark.row
        with closing(part.read(mark.pass_index, mark.row, mark.inner)) as chunks:
            for table, row, inner in chunks:
                first, end = end, end + table.num_rows
                if end > start:
                    skip = max(start - first, 0)
                    yield Chunk(table.slice(skip), first + skip, [*mark[:2], row + skip, inner])
        empty = empty + 1 if end == mark.earlier else 0
        if empty >= max(len(source.shares), 1):  # each pass reads another share, and all have been tried
            raise ValueError(
                f"Stream {source.name!r} has no rows to mix in. Check its files and its filters. If it is "
                "packed, each virtual rank's share of it must fill a row."
            )
        mark = _Mark(mark.pass_index + 1, end)
