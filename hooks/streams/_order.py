"""The first step of a stream: a source's rows in the order of a pass, and reading any stretch of it.

A shuffled pass cuts the source into consecutive lanes and shuffles the pieces within each. Every
window takes its share from every lane and is then permuted, so sorted data comes out mixed.
Saved positions refer to this order: changing it needs a new state version.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainhooks import ConfigError

from ._background import chain_ahead, map_threads
from ._options import StreamOptions
from ._pieces import Piece, Source, Tables, partition, read_piece, total_bytes, total_rows
from ._shares import share_out
from ._state import LANES, Bookmark, Order, as_count, as_pairs, refusing_damage
from ._step import Chunk, Chunks, Step, Tally
from ._tables import concat, take_rows

WINDOW_BYTES = 48 << 20
WINDOW_ROWS = 10_000, 131_072  # the most where the source does not tell its size, and where it does
SHARED_LANES = 64  # for all virtual ranks together, since each lane holds a table
THREADED_READERS = 16  # more share one thread, since the allocator keeps freed memory for each thread
AHEAD_BYTES = 32 << 20  # for each reading thread


@dataclass(frozen=True)
class SourceRows:
    source: Source
    options: StreamOptions = StreamOptions()  # noqa: RUF009 (it is frozen)
    column: str | None = None  # the only one to give
    shuffle: Order | None = None  # set once it is opened
    hosted: int = 1  # the readers in this process, which divide the reading ahead among them
    shares: Sequence[Sequence[Piece]] = ()  # of the virtual ranks, if it is shared out by pieces
    share: int = 0

    endless = False

    @property
    def name(self) -> str:
        return self.options.name or "default"

    @property
    def identity(self) -> str:
        return self.source.identity

    @property
    def settings(self) -> dict[str, Any]:
        options = self.options
        return {
            "shuffle": options.shuffle,
            "seed": options.seed if options.shuffle else None,
            "shuffle_window": options.shuffle_window,
            "columns": options.columns and list(options.columns),
        }

    @cached_property
    def rows(self) -> int | None:
        return total_rows(self.source.pieces)

    @property
    def sources(self) -> list[SourceRows]:
        return [self]

    def over(self, sources: Iterator[SourceRows]) -> SourceRows:
        return next(sources)

    def tally(self, pass_index: int, row: int, bookmark: Bookmark, shares: int) -> list[Tally]:
        return [Tally(row, pass_index + (min(row * shares / self.rows, 1) if self.rows else 0))]

    def only(self, column: str) -> SourceRows:
        only = replace(self, column=column)
        if self.source.schema:
            only._chosen(self.source.schema.empty_table())
        return only

    def order(self, among: int, sources: int = 1) -> Order | None:
        """How to shuffle, if one process may host so many virtual ranks, each with so many sources."""
        if not self.options.shuffle:
            return None
        window = self.options.shuffle_window or max(
            self._default_window // sources // min(among, SHARED_LANES), 1
        )
        return Order(window, min(max(SHARED_LANES // among, 1), LANES))

    def opened(self, order: Order | None, world_size: int, hosted: int = 1) -> SourceRows:
        """The rows as they are for a pass that starts now."""
        return replace(self, source=self.source.current(world_size), shuffle=order, hosted=hosted)

    def in_share(self, share: int) -> SourceRows:
        return replace(self, share=share)

    def read(
        self, pass_index: int, start: int = 0, bookmark: Bookmark = None, stop: int | None = None
    ) -> Chunks:
        """Only the pieces that hold the rows are read, where that can be told."""
        mark = _Mark.of(bookmark) if bookmark else None
        pieces, threads = self.source.pieces, max(self.source.threads // self.hosted, 1)
        if count := len(self.shares):
            # Each pass takes the next share, so that a small share is not seen more often than a large one.
            pieces, pass_index = (
                self.shares[(self.share + pass_index) % count],
                pass_index * count + self.share,
            )
        if self.shuffle is None:
            chunks = _in_sequence(pieces, start, stop, mark, threads, AHEAD_BYTES // self.hosted)
        else:
            shuffle = _Shuffle(self.options.seed, pass_index, *self.shuffle)
            chunks = _in_windows(pieces, start, stop, mark, threads, shuffle)
            if self.hosted <= THREADED_READERS:
                chunks = chain_ahead([chunks], lambda _: 1, threads=1, limit=1)
        with closing(chunks):
            for table, row, found in chunks:
                first = max(start - row, 0)
                last = table.num_rows if stop is None else min(stop - row, table.num_rows)
                if first < last:
                    yield Chunk(self._chosen(table).slice(first, last - first), row + first, found)

    def _chosen(self, table: pa.Table) -> pa.Table:
        if self.column is None:
            return table
        if self.column not in table.schema.names:
            raise ConfigError(
                f"Stream {self.name!r} has no column {self.column!r} to pack. Pass one of "
                f"{table.schema.names} as column=."
            )
        return table.select([self.column])

    @cached_property
    def _default_window(self) -> int:
        rows, nbytes, most = self.rows, total_bytes(self.source.pieces), WINDOW_ROWS[1]
        if not rows or not nbytes:
            (rows, nbytes), most = _sample_size(self.source.pieces), WINDOW_ROWS[0]
        fitting = max(WINDOW_BYTES * rows // max(nbytes, 1), 1)
        # A power of two, so that a slightly different size estimate does not change the order.
        return most if fitting >= most else 1 << (fitting.bit_length() - 1)


def each_share(
    step: Step[SourceRows], wanted: Iterable[int], count: int
) -> Iterator[tuple[int, Step[SourceRows]]]:
    """The step over the pieces of each of these virtual ranks, of `count` in all."""
    sources = [replace(source, shares=share_out(source.source.pieces, count)) for source in step.sources]
    for index in wanted:
        yield index, step.over(source.in_share(index) for source in sources)


def _sample_size(pieces: Sequence[Piece]) -> tuple[int, int]:
    """The rows and bytes of the first table."""
    for piece in pieces:
        with closing(read_piece(piece)) as tables:
            for table in tables:
                return table.num_rows, table.nbytes
    return 1, 1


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
    lanes: int

    def random(self, *purpose: object) -> np.random.RandomState:
        # NumPy promises that RandomState, unlike its newer generators, gives the same numbers for good.
        key = hashlib.sha256(repr((self.seed, self.pass_index, *purpose)).encode()).digest()
        return np.random.RandomState(np.frombuffer(key, "<u4"))


def _in_sequence(
    pieces: Sequence[Piece], start: int, stop: int | None, bookmark: _Mark | None, threads: int, limit: int
) -> Chunks:
    chosen: Iterator[tuple[int, Piece]]
    if total_rows(pieces) is None:
        first, row = (bookmark.lanes[0][0], bookmark.row) if bookmark else (0, 0)
        chosen = iter(enumerate(pieces[first:], first))
    else:
        first, within = _locate(pieces, start)
        last = len(pieces) if stop is None else _locate(pieces, stop - 1)[0] + 1
        row, chosen = start - within, _joined(pieces, first, last)
    readers = (_numbered(index, piece) for index, piece in chosen)
    tables = chain_ahead(readers, lambda item: item[1].get_total_buffer_size(), threads=threads, limit=limit)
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
    for number, run in enumerate(partition(pieces, shuffle.lanes)):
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
    pieces: Sequence[Piece],
    start: int,
    stop: int | None,
    bookmark: _Mark | None,
    threads: int,
    shuffle: _Shuffle,
) -> Chunks:
    lanes = _lanes(pieces, shuffle)
    if total_rows(pieces):
        bookmark = _bookmark_at(lanes, start)
    row, window = (bookmark.row, bookmark.window) if bookmark else (0, 0)
    for lane, cursor in zip(lanes, bookmark.lanes if bookmark else (), strict=False):
        lane.index, lane.taken = cursor
    try:
        while stop is None or row < stop:
            mark = _Mark(row, window, tuple((lane.index, lane.taken) for lane in lanes)).saved()
            tables = [table for share in map_threads(_Lane.take, lanes, threads) for table in share]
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
