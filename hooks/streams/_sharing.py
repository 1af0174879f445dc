"""Cutting one pass into each rank's batches, each with the position after it.

Rows are dealt like cards: row n of all that training takes comes from virtual rank n % virtual, and goes
to rank n % ranks. So a step's rows do not depend on the number of ranks, if that divides `virtual`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pyarrow as pa

from trainhooks import get_logger

from ._order import SourceRows, each_share
from ._state import Position, Span, dealt
from ._step import Chunk, Chunks, Cursor, Step
from ._tables import concat

log = get_logger(__name__)

Batches = Generator[tuple[pa.Table, Position], None, None]


@dataclass(frozen=True)
class Sharing:
    batch_size: int
    rank: int
    ranks: int
    virtual: int
    drop_last: bool
    keep_all: bool

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.ranks

    @property
    def hosted(self) -> range:
        return range(self.rank, self.virtual, self.ranks)

    def usable(self, rows: int, saved: Position | None = None) -> int:
        """How many of the rows are shared out: now, or by the ranks that saved a position."""
        step_rows, virtual = (saved.step_rows, saved.ranks) if saved else (self.step_rows, self.virtual)
        rest = rows % step_rows
        return rows - rest if not self.keep_all and (self.drop_last or rest < virtual) else rows

    def batches(self, rows: int) -> int:
        """This rank's. The last batches are uneven rather than dropped."""
        return -(-dealt(self.usable(rows), self.rank, self.ranks) // self.batch_size)


def rank_batches(step: Step[SourceRows], sharing: Sharing, start: Position) -> Batches:
    if step.endless:
        return _endless(step, sharing, start)
    # A pass ends as it was begun, even if its rows have become countable since, or are no longer.
    if isinstance(step, SourceRows) and (
        start.spans is not None or (step.rows is not None and not start.row)
    ):
        return _counted(step, sharing, _shared_anew(start, sharing, step.rows or 0))
    return _uncounted(step, sharing, start)


def _deal(cursors: Mapping[int, Cursor], virtual: int, start: int, stop: int) -> list[pa.Table]:
    return [
        table
        for index, cursor in cursors.items()
        for table in cursor.take(dealt(stop, index, virtual) - dealt(start, index, virtual))
    ]


def _endless(step: Step[SourceRows], sharing: Sharing, at: Position) -> Batches:
    """Each virtual rank reads its own pieces. The position holds the others' bookmarks as last heard of."""
    virtual = sharing.virtual
    shares = list(at.shares or [(0, None)] * virtual)
    with ExitStack() as stack:
        cursors = {}
        for index, own in each_share(step, sharing.hosted, virtual):
            bookmark = shares[index][1]
            chunks = own.read(0, dealt(at.row, index, virtual), bookmark)
            cursors[index] = stack.enter_context(closing(Cursor(chunks, bookmark)))
        while True:
            row = at.row + sharing.step_rows
            batch = concat(_deal(cursors, virtual, at.row, row))
            for index, cursor in cursors.items():
                shares[index] = dealt(row, index, virtual), cursor.bookmark
            at = at._replace(batches=at.batches + 1, ranks=virtual, row=row, shares=tuple(shares))
            yield batch, at


def _counted(step: SourceRows, sharing: Sharing, at: Position) -> Batches:
    """Each virtual rank reads only its own stretch of the rows that are left."""
    spans, virtual = at.spans or (), sharing.virtual
    usable, row = sharing.usable(_length(spans)), _taken(at)
    _report_dropped(_length(spans) - usable, sharing)
    last = at.shared_at + sharing.batches(_length(spans))

    def chunks(index: int, taken: int) -> Chunks:
        for first, stop in _rest_of_share(spans, usable, taken, index, virtual):
            yield from step.read(at.pass_index, first, stop=stop)

    with ExitStack() as stack:
        cursors = {
            index: stack.enter_context(closing(Cursor(chunks(index, row)))) for index in sharing.hosted
        }
        for batches in range(at.batches + 1, last + 1):
            start, row = row, min(row + sharing.step_rows, usable)
            batch = concat(_deal(cursors, virtual, start, row))
            yield batch, at._replace(batches=batches, finished=batches == last)
        for cursor in cursors.values():
            cursor.ready()  # a piece checks its row count when it ends


def _shared_anew(at: Position, sharing: Sharing, rows: int) -> Position:
    """The position in a pass of known length, with the rows that are left cut for this sharing."""
    if at.spans is None:
        left: tuple[Span, ...] = ((0, rows),)
    elif (at.step_rows, at.ranks) == (sharing.step_rows, sharing.virtual):
        return at
    else:
        usable = sharing.usable(_length(at.spans), at)
        rests = (_rest_of_share(at.spans, usable, _taken(at), index, at.ranks) for index in range(at.ranks))
        left = (*(span for rest in rests for span in rest), *_cut(at.spans, usable, _length(at.spans)))
    return at._replace(spans=left, shared_at=at.batches, ranks=sharing.virtual, step_rows=sharing.step_rows)


def batches_in_pass(at: Position, sharing: Sharing, rows: int) -> int:
    at = _shared_anew(at, sharing, rows)
    return at.shared_at + sharing.batches(_length(at.spans or ()))


def _taken(at: Position) -> int:
    return (at.batches - at.shared_at) * at.step_rows


def _rest_of_share(
    spans: Sequence[Span], usable: int, taken: int, index: int, virtual: int
) -> Iterator[Span]:
    first = _before(usable, index, virtual)
    return _cut(spans, first + dealt(taken, index, virtual), first + dealt(usable, index, virtual))


def _before(rows: int, index: int, count: int) -> int:
    """The rows that are dealt to the ranks before this one."""
    return rows // count * index + min(rows % count, index)


def _length(spans: Sequence[Span]) -> int:
    return sum(stop - first for first, stop in spans)


def _cut(spans: Sequence[Span], start: int, stop: int) -> Iterator[Span]:
    """Rows `start` to `stop` of the spans laid end to end."""
    for first, last in spans:
        low, high = max(start, 0), min(stop, last - first)
        if low < high:
            yield first + low, first + high
        start, stop = start - (last - first), stop - (last - first)


def _uncounted(step: Step[SourceRows], sharing: Sharing, at: Position) -> Batches:
    """Every rank reads all rows and keeps its part of each step: nothing else evens out the batches."""
    width, rank, ranks = sharing.step_rows, sharing.rank, sharing.ranks
    held: deque[Chunk] = deque()
    row = end = at.row
    at = at._replace(ranks=sharing.virtual)
    with closing(step.read(at.pass_index, row, at.bookmark)) as chunks:

        def next_step() -> int:
            return sharing.usable(min(end - row, width))

        while True:
            # One step more than needed is read, so that the last batch is known to be the last.
            while end < row + 2 * width and (chunk := next(chunks, None)):
                held.append(chunk)
                end += chunk.table.num_rows
            rows = next_step()
            if rows <= rank:
                _report_dropped(end - row, sharing)
                return
            batch = _rows_of(held, row + _before(rows, rank, ranks), row + _before(rows, rank + 1, ranks))
            row += rows
            while len(held) > 1 and held[1].row <= row:
                held.popleft()
            at = at._replace(
                finished=next_step() <= rank, batches=at.batches + 1, row=row, bookmark=held[0].bookmark
            )
            yield batch, at


def _rows_of(chunks: Sequence[Chunk], first: int, stop: int) -> pa.Table:
    parts = []
    for table, row, _ in chunks:
        low, high = max(first - row, 0), min(stop - row, table.num_rows)
        if low < high:
            parts.append(table.slice(low, high - low))
    return concat(parts)


def _report_dropped(rows: int, sharing: Sharing) -> None:
    if rows and sharing.rank == 0:
        if sharing.drop_last:
            log.info("rows left out of this pass: they do not fill a batch on every rank", rows=rows)
        else:
            log.warning(
                "rows left out of this pass: too few for every rank", rows=rows, ranks=sharing.virtual
            )
