"""Cutting one pass into each rank's batches, each with the position after it."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import pyarrow as pa

from trainhooks import get_logger

from ._pieces import Tables
from ._state import Position, Span
from ._step import Chunk, Step
from ._tables import concat, rebatch

log = get_logger(__name__)

Batches = Generator[tuple[pa.Table, Position], None, None]


@dataclass(frozen=True)
class Sharing:
    """How rows are shared out: every rank gets the same number of batches."""

    batch_size: int
    ranks: int
    drop_last: bool

    def shares(self, rows: int) -> list[int]:
        """How many of the rows each rank gets. The last batches are uneven rather than dropped."""
        steps, rest = divmod(rows, self.batch_size * self.ranks)
        if self.drop_last or rest < self.ranks:
            rest = 0
        each, extra = divmod(rest, self.ranks)
        return [steps * self.batch_size + each + (rank < extra) for rank in range(self.ranks)]

    def batches(self, rows: int) -> int:
        return -(-self.shares(rows)[0] // self.batch_size)


def rank_batches(step: Step, sharing: Sharing, rank: int, start: Position) -> Batches:
    rows = step.rows
    return (
        _uncounted(step, sharing, rank, start) if rows is None else _counted(step, sharing, rank, start, rows)
    )


def _counted(step: Step, sharing: Sharing, rank: int, start: Position, rows: int) -> Batches:
    """Each rank reads only its own stretch of the rows that are left."""
    left = ((0, rows),) if start.spans is None else _spans_left(start, sharing)
    count = _length(left)
    shares = sharing.shares(count)
    _report_dropped(count - sum(shares), sharing, rank)
    base = start._replace(spans=left, ranks=sharing.ranks, shared_at=start.batches)
    last = start.batches + sharing.batches(count)

    def tables() -> Tables:
        for first, stop in _cut(left, sum(shares[:rank]), sum(shares[: rank + 1])):
            with closing(step.read(start.pass_index, first, stop)) as chunks:
                for chunk in chunks:
                    yield chunk.table

    with closing(tables()) as own:
        for batches, batch in enumerate(rebatch(own, sharing.batch_size), start.batches + 1):
            yield batch, base._replace(batches=batches, finished=batches == last)


def batches_left(at: Position, sharing: Sharing) -> int:
    return sharing.batches(_length(_spans_left(at, sharing)))


def _spans_left(at: Position, sharing: Sharing) -> tuple[Span, ...]:
    """What the ranks that saved `at` had not taken. As many ranks get back exactly their own."""
    spans = at.spans or ()
    taken = (at.batches - at.shared_at) * sharing.batch_size
    left: list[Span] = []
    offset = 0
    for share in replace(sharing, ranks=at.ranks).shares(_length(spans)):
        left += _cut(spans, offset + taken, offset + share)
        offset += share
    return (*left, *_cut(spans, offset, _length(spans)))


def _length(spans: Sequence[Span]) -> int:
    return sum(stop - first for first, stop in spans)


def _cut(spans: Sequence[Span], start: int, stop: int) -> Iterator[Span]:
    """Rows `start` to `stop` of the spans laid end to end."""
    for first, last in spans:
        low, high = max(start, 0), min(stop, last - first)
        if low < high:
            yield first + low, first + high
        start, stop = start - (last - first), stop - (last - first)


def _uncounted(step: Step, sharing: Sharing, rank: int, start: Position) -> Batches:
    """Every rank reads all rows and keeps its part of each step: nothing else evens out the batches."""
    width = sharing.batch_size * sharing.ranks
    held: deque[Chunk] = deque()
    row = end = start.row
    batches = start.batches
    with closing(step.read(start.pass_index, start.row, None, start.bookmark)) as chunks:
        while True:
            # One step more than needed is read, so that the last batch is known to be the last.
            while end < row + 2 * width and (chunk := next(chunks, None)):
                held.append(chunk)
                end += chunk.table.num_rows
            shares = sharing.shares(min(end - row, width))
            if not shares[0]:
                _report_dropped(end - row, sharing, rank)
                return
            first = row + sum(shares[:rank])
            batch = _rows_of(held, first, first + shares[rank])
            row, batches = row + sum(shares), batches + 1
            while len(held) > 1 and held[1].row <= row:
                held.popleft()
            finished = not sharing.shares(min(end - row, width))[0]
            yield (
                batch,
                Position(
                    start.pass_index, finished, batches, sharing.ranks, row=row, bookmark=held[0].bookmark
                ),
            )


def _rows_of(chunks: Sequence[Chunk], first: int, stop: int) -> pa.Table:
    parts = []
    for table, row, _ in chunks:
        low, high = max(first - row, 0), min(stop - row, table.num_rows)
        if low < high:
            parts.append(table.slice(low, high - low))
    return concat(parts)


def _report_dropped(rows: int, sharing: Sharing, rank: int) -> None:
    if rows and rank == 0:
        if sharing.drop_last:
            log.info("rows left out of this pass: they do not fill a batch on every rank", rows=rows)
        else:
            log.warning("rows left out of this pass: too few for every rank", rows=rows, ranks=sharing.ranks)
