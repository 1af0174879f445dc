"""The first step of a stream: a source's rows in the order of a pass, and reading any stretch of it.

A shuffled pass cuts the source into consecutive lanes and shuffles the pieces within each. Every
window takes its share from every lane and is then permuted, so sorted data comes out mixed.
Saved positions refer to this order: changing it needs a new state version.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ._background import chain_ahead, map_threads
from ._options import StreamOptions
from ._pieces import Piece, Source, Tables, partition, read_piece, total_bytes, total_rows
from ._state import as_count, as_pairs, refusing_damage
from ._step import Bookmark, Chunk
from ._tables import concat, take_rows

LANES = 16
WINDOW_BYTES = 48 << 20
WINDOW_ROWS = 1_024, 10_000, 131_072  # the least, the default for rows of unknown size, the most
AHEAD_BYTES = 32 << 20  # for each reading thread


@dataclass(frozen=True)
class SourceRows:
    source: Source
    seed: int = 0
    window: int | None = None  # None keeps the source's own order

    @classmethod
    def of(cls, source: Source, options: StreamOptions) -> SourceRows:
        window = (options.shuffle_window or _default_window(source)) if options.shuffle else None
        return cls(source, options.seed, window)

    @property
    def identity(self) -> str:
        return self.source.identity

    @property
    def settings(self) -> dict[str, Any]:
        shuffle = self.window is not None
        return {"shuffle": shuffle, "seed": self.seed if shuffle else None, "shuffle_window": self.window}

    @property
    def rows(self) -> int | None:
        return total_rows(self.source.pieces)

    def current(self, world_size: int) -> SourceRows:
        return replace(self, source=self.source.current(world_size))

    def read(
        self, pass_index: int, start: int = 0, stop: int | None = None, bookmark: Bookmark | None = None
    ) -> Generator[Chunk, None, None]:
        """Only the pieces that hold the rows are read, where that can be told."""
        mark = _Mark.of(bookmark) if bookmark else None
        if self.window is None:
            chunks = _in_sequence(self.source, start, stop, mark)
        else:
            windows = _in_windows(
                self.source, _Shuffle(self.seed, pass_index, self.window), start, stop, mark
            )
            chunks = chain_ahead([windows], _size, threads=1, limit=1)
        with closing(chunks):
            for table, row, found in chunks:
                first = max(start - row, 0)
                last = table.num_rows if stop is None else min(stop - row, table.num_rows)
                if first < last:
                    yield Chunk(table.slice(first, last - first), row + first, found)


class _Mark(NamedTuple):
    """How to reach `row` of a pass without reading from its start."""

    row: int
    window: int
    lanes: tuple[tuple[int, int], ...]  # for each lane: pieces finished, rows taken from the next

    @classmethod
    def of(cls, saved: Bookmark) -> _Mark:
        with refusing_damage():
            return cls(as_count(saved["row"]), as_count(saved["window"]), as_pairs(saved["lanes"]))

    def saved(self) -> Bookmark:
        return {"row": self.row, "window": self.window, "lanes": list(map(list, self.lanes))}


@dataclass(frozen=True)
class _Shuffle:
    seed: int
    pass_index: int
    window: int

    def random(self, *purpose: object) -> np.random.RandomState:
        # NumPy promises that RandomState, unlike its newer generators, gives the same numbers for good.
        key = hashlib.sha256(repr((self.seed, self.pass_index, *purpose)).encode()).digest()
        return np.random.RandomState(np.frombuffer(key, "<u4"))


def _default_window(source: Source) -> int:
    least, unknown, most = WINDOW_ROWS
    rows, nbytes = total_rows(source.pieces), total_bytes(source.pieces)
    if not rows or not nbytes:
        return unknown
    # A power of two, so that a slightly different size estimate does not change the order.
    return 1 << (min(max(WINDOW_BYTES * rows // nbytes, least), most).bit_length() - 1)


def _size(chunk: Chunk) -> int:
    return int(chunk.table.get_total_buffer_size())


def _in_sequence(
    source: Source, start: int, stop: int | None, bookmark: _Mark | None
) -> Generator[Chunk, None, None]:
    pieces = source.pieces
    chosen: Iterator[tuple[int, Piece]]
    if total_rows(pieces) is None:
        first, row = (bookmark.lanes[0][0], bookmark.row) if bookmark else (0, 0)
        chosen = iter(enumerate(pieces[first:], first))
    else:
        first, within = _locate(pieces, start)
        last = len(pieces) if stop is None else _locate(pieces, stop - 1)[0] + 1
        row, chosen = start - within, _joined(pieces, first, last)
    readers = (_numbered(index, piece) for index, piece in chosen)
    tables = chain_ahead(
        readers, lambda item: item[1].get_total_buffer_size(), threads=source.threads, limit=AHEAD_BYTES
    )
    marked, mark = None, _Mark(0, 0, ()).saved()
    with closing(tables):
        for index, table in tables:
            if marked != index:
                marked, mark = index, _Mark(row, 0, ((index, 0),)).saved()
            yield Chunk(table, row, mark)
            row += table.num_rows


def _numbered(index: int, piece: Piece) -> Generator[tuple[int, pa.Table], None, None]:
    with closing(read_piece(piece)) as tables:
        for table in tables:
            yield index, table


def _joined(pieces: Sequence[Piece], first: int, last: int) -> Iterator[tuple[int, Piece]]:
    while first < last:
        index, piece = first, pieces[first]
        first += 1
        while first < last and (both := piece.joined(pieces[first])):
            piece, first = both, first + 1
        yield index, piece


def _locate(pieces: Sequence[Piece], row: int) -> tuple[int, int]:
    """The piece that holds a row, and the row's place in it."""
    starts = [0, *accumulate(piece.rows or 0 for piece in pieces)]
    index = bisect_right(starts, row) - 1
    return index, row - starts[index]


class _Lane:
    def __init__(self, pieces: list[Piece], quota: int) -> None:
        self.pieces, self.quota = pieces, quota
        self.index = self.taken = 0
        self._tables: Tables | None = None
        self._held: pa.Table | None = None

    def take(self) -> list[pa.Table]:
        """This lane's share of the next window."""
        share, missing = [], self.quota
        while missing and self.index < len(self.pieces):
            if self._held is None:
                self._tables = self._tables or read_piece(self.pieces[self.index], self.taken)
                self._held = next(self._tables, None)
            if self._held is None:
                self.index, self.taken, self._tables = self.index + 1, 0, None
                continue
            count = min(missing, self._held.num_rows)
            share.append(self._held.slice(0, count))
            self._held = self._held.slice(count) if count < self._held.num_rows else None
            self.taken, missing = self.taken + count, missing - count
        return share

    def close(self) -> None:
        if self._tables is not None:
            self._tables.close()


def _lanes(pieces: Sequence[Piece], shuffle: _Shuffle) -> list[_Lane]:
    rows, weight = total_rows(pieces), max(sum(piece.weight for piece in pieces), 1)
    lanes = []
    for number, run in enumerate(partition(pieces, LANES)):
        if rows:  # windows of equal size, since a small last one would hardly be shuffled
            quota = _divide_up(total_rows(run) or 0, _divide_up(rows, shuffle.window))
        else:
            quota = _divide_up(shuffle.window * sum(piece.weight for piece in run), weight)
        shuffled = [run[at] for at in shuffle.random("lane", number).permutation(len(run))]
        lanes.append(_Lane(shuffled, max(quota, 1)))
    return lanes


def _divide_up(number: int, by: int) -> int:
    return -(-number // by)


def _bookmark_at(lanes: list[_Lane], row: int) -> _Mark:
    """Work out from the row counts where each lane stands in the window that holds `row`."""
    sizes = [total_rows(lane.pieces) or 0 for lane in lanes]

    def taken_before(window: int) -> list[int]:
        return [min(window * lane.quota, size) for lane, size in zip(lanes, sizes, strict=True)]

    window = bisect_right(range(row + 1), row, key=lambda window: sum(taken_before(window))) - 1
    taken = taken_before(window)
    cursors = tuple(_locate(lane.pieces, count) for lane, count in zip(lanes, taken, strict=True))
    return _Mark(sum(taken), window, cursors)


def _in_windows(
    source: Source, shuffle: _Shuffle, start: int, stop: int | None, bookmark: _Mark | None
) -> Generator[Chunk, None, None]:
    lanes = _lanes(source.pieces, shuffle)
    if total_rows(source.pieces) is not None:
        bookmark = _bookmark_at(lanes, start)
    row, window = (bookmark.row, bookmark.window) if bookmark else (0, 0)
    for lane, cursor in zip(lanes, bookmark.lanes if bookmark else (), strict=False):
        lane.index, lane.taken = cursor
    try:
        while stop is None or row < stop:
            mark = _Mark(row, window, tuple((lane.index, lane.taken) for lane in lanes)).saved()
            tables = [table for share in map_threads(_Lane.take, lanes, source.threads) for table in share]
            if not tables:
                return
            rows = sum(table.num_rows for table in tables)
            mixed = take_rows(concat(tables), shuffle.random("window", window).permutation(rows))
            del tables
            yield Chunk(mixed, row, mark)
            row, window = row + rows, window + 1
    finally:
        for lane in lanes:
            lane.close()
