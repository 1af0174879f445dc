"""The two orders in which pieces are read: as they lie, and shuffled.

A shuffled pass cuts the source into consecutive lanes and shuffles the pieces within each. Every
window takes its share from every lane and is then permuted, so sorted data comes out mixed.
Saved positions refer to this order: changing it needs a new state version.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from .._pieces import Piece, partition, read_piece, total_rows
from .._state import Bookmark, as_count, refusing_damage
from .._tables import Slice, concat, take_rows
from .._threads import chain_ahead, side_by_side
from .step import Chunk, Chunks, Cursor

Place = tuple[int, int]  # in a lane: the pieces finished, and the rows taken from the next


class Mark(NamedTuple):
    """How to reach `row` of a pass without reading from its start."""

    row: int = 0
    window: int = 0
    lanes: Sequence[Place] = ()

    @classmethod
    def of(cls, saved: Bookmark) -> "Mark":
        if saved is None:
            return cls()
        with refusing_damage():
            lanes = [(as_count(pieces), as_count(rows)) for pieces, rows in saved["lanes"]]
            return cls(as_count(saved["row"]), as_count(saved["window"]), lanes)


class Shuffle(NamedTuple):
    seed: int
    pass_index: int
    window: int
    lanes: int

    def permutation(self, count: int, *purpose: object) -> np.typing.NDArray[np.int64]:
        # NumPy promises that RandomState, unlike its newer generators, gives the same numbers for good.
        key = hashlib.sha256(repr((self.seed, self.pass_index, *purpose)).encode()).digest()
        return np.random.RandomState(np.frombuffer(key, "<u4")).permutation(count)


def in_sequence(
    pieces: Sequence[Piece], start: int, stop: int | None, mark: Mark, threads: int, depth: int
) -> Chunks:
    chosen: Iterable[tuple[int, Piece]]
    if total_rows(pieces) is None:
        first = mark.lanes[0][0] if mark.lanes else 0
        row = mark.row
        chosen = enumerate(pieces[first:], first)
    else:
        first, within = _locate(pieces, start)
        row = start - within
        chosen = _joined(pieces, first, len(pieces) if stop is None else _locate(pieces, stop - 1)[0] + 1)
    readers = (_chunks_of([piece], index) for index, piece in chosen)
    with closing(chain_ahead(readers, threads=threads, depth=depth)) as chunks:
        for table, within, index in chunks:
            yield Chunk(table, row, Mark(row - within, 0, [(index, 0)])._asdict())
            row += table.num_rows


def _chunks_of(pieces: Sequence[Piece], first: int, row: int = 0) -> Chunks:
    """Rows are numbered within their piece, whose index, counted from `first`, is the bookmark."""
    for index, piece in enumerate(pieces, first):
        with closing(read_piece(piece, row)) as tables:
            for table in tables:
                yield Chunk(table, row, index)
                row += table.num_rows
        row = 0


def _joined(pieces: Sequence[Piece], first: int, last: int) -> Iterator[tuple[int, Piece]]:
    while first < last:
        index = first
        piece = pieces[first]
        first += 1
        while first < last and (both := piece.joined(pieces[first])):
            piece = both
            first += 1
        yield index, piece


def _locate(pieces: Sequence[Piece], row: int) -> tuple[int, int]:
    """The piece that holds a row, and the row's place in it."""
    starts = [0, *accumulate(piece.rows or 0 for piece in pieces)]
    index = bisect_right(starts, row) - 1
    return index, row - starts[index]


class _Lane(NamedTuple):
    pieces: list[Piece]
    quota: int  # its rows in each window


def _lanes(pieces: Sequence[Piece], shuffle: Shuffle) -> list[_Lane]:
    rows = total_rows(pieces)
    weight = max(sum(piece.weight for piece in pieces), 1)
    lanes = []
    for number, run in enumerate(partition(pieces, shuffle.lanes)):
        if rows:  # windows of equal size, since a small last one would hardly be shuffled
            quota = _divide_up(total_rows(run) or 0, _divide_up(rows, shuffle.window))
        else:
            quota = _divide_up(shuffle.window * sum(piece.weight for piece in run), weight)
        lanes.append(_Lane([run[at] for at in shuffle.permutation(len(run), "lane", number)], max(quota, 1)))
    return lanes


def _divide_up(number: int, by: int) -> int:
    return -(-number // by)


def _mark_at(lanes: list[_Lane], row: int) -> Mark:
    """Work out from the row counts where each lane stands in the window that holds `row`."""
    sizes = [total_rows(lane.pieces) or 0 for lane in lanes]

    def taken_before(window: int) -> list[int]:
        return [min(window * lane.quota, size) for lane, size in zip(lanes, sizes, strict=True)]

    window = bisect_right(range(row + 1), row, key=lambda window: sum(taken_before(window))) - 1
    taken = taken_before(window)
    return Mark(sum(taken), window, [_locate(lane.pieces, n) for lane, n in zip(lanes, taken, strict=True)])


def in_windows(
    pieces: Sequence[Piece], start: int, stop: int | None, mark: Mark, threads: int, shuffle: Shuffle
) -> Chunks:
    lanes = _lanes(pieces, shuffle)
    row, window, places = _mark_at(lanes, start) if total_rows(pieces) else mark
    places = places or [(0, 0)] * len(lanes)
    size = _divide_up(len(lanes), threads) or 1
    groups = [_shares(lanes[at : at + size], places[at : at + size]) for at in range(0, len(lanes), size)]
    with closing(side_by_side(groups)) as rounds:
        while stop is None or row < stop:
            shares = [share for group in next(rounds) for share in group or ()]
            rows = sum(one.size for slices, _ in shares for one in slices)
            if not rows:
                return
            bookmark = Mark(row, window, places)._asdict()
            places = [place for _, place in shares]
            order = shuffle.permutation(rows, "window", window)
            mixed = take_rows(concat([one for slices, _ in shares for one in slices]), order)
            del shares
            yield Chunk(mixed, row, bookmark)
            row += rows
            window += 1


def _shares(
    lanes: Sequence[_Lane], places: Sequence[Place]
) -> Generator[list[tuple[list[Slice], Place]], None, None]:
    """For one window after another, each lane's rows and its place after them."""
    with ExitStack() as stack:
        cursors = [
            stack.enter_context(closing(Cursor(_chunks_of(lane.pieces[index:], index, taken))))
            for lane, (index, taken) in zip(lanes, places, strict=True)
        ]
        while True:
            yield [
                (cursor.take(lane.quota), cursor.place() or (len(lane.pieces), 0))
                for cursor, lane in zip(cursors, lanes, strict=True)
            ]
