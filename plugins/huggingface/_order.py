"""The order of the rows in one pass, and reading any stretch of it.

A shuffled pass cuts the source into consecutive lanes and shuffles the pieces within each. Every
window takes its share from every lane and is then permuted, so sorted data comes out mixed.
Saved positions refer to this order: changing it needs a new state version.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ._background import chain_ahead, map_threads
from ._pieces import TABLE_BYTES, Piece, Source, Tables, partition, total_bytes, total_rows
from ._state import Bookmark
from ._tables import concat, gather

LANES = 16
WINDOW_BYTES = 48 << 20
WINDOW_ROWS = 1_024, 10_000, 131_072  # the least, the default for rows of unknown size, the most
AHEAD_BYTES = 8 * TABLE_BYTES  # for each reading thread


class Chunk(NamedTuple):
    table: pa.Table
    row: int  # the number of its first row in the pass
    bookmark: Bookmark  # leads to this chunk or to an earlier one


@dataclass(frozen=True)
class Shuffle:
    seed: int
    pass_index: int
    window: int

    def random(self, *purpose: object) -> np.random.RandomState:
        # NumPy promises that RandomState, unlike its newer generators, gives the same numbers for good.
        key = hashlib.sha256(repr((self.seed, self.pass_index, *purpose)).encode()).digest()
        return np.random.RandomState(np.frombuffer(key, "<u4"))


def default_window(source: Source) -> int:
    least, unknown, most = WINDOW_ROWS
    rows, nbytes = total_rows(source.pieces), total_bytes(source.pieces)
    if not rows or not nbytes:
        return unknown
    # A power of two, so that a slightly different size estimate does not change the order.
    return 1 << (min(max(WINDOW_BYTES * rows // nbytes, least), most).bit_length() - 1)


def read_order(
    source: Source,
    shuffle: Shuffle | None,
    start: int = 0,
    stop: int | None = None,
    bookmark: Bookmark | None = None,
) -> Generator[Chunk, None, None]:
    """Rows `start` to `stop` of a pass. Only the pieces that hold them are read, where that can be told."""
    if shuffle is None:
        chunks = _in_sequence(source, start, stop, bookmark)
    else:
        windows = _in_windows(source, shuffle, start, stop, bookmark)
        chunks = chain_ahead([windows], _size, threads=1, limit=1)
    with closing(chunks):
        for table, row, mark in chunks:
            first = max(start - row, 0)
            last = table.num_rows if stop is None else min(stop - row, table.num_rows)
            if first < last:
                yield Chunk(table.slice(first, last - first), row + first, mark)


def _size(chunk: Chunk) -> int:
    return int(chunk.table.get_total_buffer_size())


def _in_sequence(
    source: Source, start: int, stop: int | None, bookmark: Bookmark | None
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
    mark = None
    with closing(tables):
        for index, table in tables:
            if mark is None or mark.lanes[0][0] != index:
                mark = Bookmark(row, 0, ((index, 0),))
            yield Chunk(table, row, mark)
            row += table.num_rows


def _numbered(index: int, piece: Piece) -> Generator[tuple[int, pa.Table], None, None]:
    with closing(piece.read()) as tables:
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
                self._tables = self._tables or self.pieces[self.index].read(self.taken)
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


def _lanes(pieces: Sequence[Piece], shuffle: Shuffle) -> list[_Lane]:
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


def _bookmark_at(lanes: list[_Lane], row: int) -> Bookmark:
    """Work out from the row counts where each lane stands in the window that holds `row`."""
    sizes = [total_rows(lane.pieces) or 0 for lane in lanes]

    def taken_before(window: int) -> list[int]:
        return [min(window * lane.quota, size) for lane, size in zip(lanes, sizes, strict=True)]

    window = bisect_right(range(row + 1), row, key=lambda window: sum(taken_before(window))) - 1
    taken = taken_before(window)
    cursors = tuple(_locate(lane.pieces, count) for lane, count in zip(lanes, taken, strict=True))
    return Bookmark(sum(taken), window, cursors)


def _in_windows(
    source: Source, shuffle: Shuffle, start: int, stop: int | None, bookmark: Bookmark | None
) -> Generator[Chunk, None, None]:
    lanes = _lanes(source.pieces, shuffle)
    if total_rows(source.pieces) is not None:
        bookmark = _bookmark_at(lanes, start)
    row, window = (bookmark.row, bookmark.window) if bookmark else (0, 0)
    for lane, cursor in zip(lanes, bookmark.lanes if bookmark else (), strict=False):
        lane.index, lane.taken = cursor
    try:
        while stop is None or row < stop:
            mark = Bookmark(row, window, tuple((lane.index, lane.taken) for lane in lanes))
            tables = [table for share in map_threads(_Lane.take, lanes, source.threads) for table in share]
            if not tables:
                return
            rows = sum(table.num_rows for table in tables)
            mixed = gather(concat(tables), shuffle.random("window", window).permutation(rows))
            del tables
            yield Chunk(mixed, row, mark)
            row, window = row + rows, window + 1
    finally:
        for lane in lanes:
            lane.close()
