"""Cutting one pass into each rank's batches, each with the position after it.

Rows are dealt like cards: row n of all that training takes comes from virtual rank n % virtual, and goes
to rank n % ranks. So a step's rows do not depend on the number of ranks, if that divides `virtual`.
"""

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from trainhooks import get_logger

from .._state import Position, dealt
from .._steps.changes import past_changes, with_phases
from .._steps.source import SourceRows
from .._steps.step import Chunk, Chunks, Cursor, Step
from .._tables import Slice
from .shares import share_out

log = get_logger(__name__)

Batches = Generator[tuple[list[Slice], Position], None, None]
Spans = Sequence[Sequence[int]]  # each is a first row, and the row after its last


class Sharing(NamedTuple):
    step_rows: int  # of all ranks together
    rank: int
    ranks: int
    virtual: int
    drop_last: bool
    keep_all: bool
    evens_out: bool

    @property
    def hosted(self) -> range:
        return range(self.rank, self.virtual, self.ranks)

    @property
    def least_rows(self) -> int:
        """Those of the smallest step. Going by the virtual ranks keeps it the same on any real ones."""
        return 1 if self.keep_all else self.step_rows if self.drop_last else min(self.virtual, self.step_rows)

    def next_step(self, left: int) -> int:
        """The rows of the next step, when so many are left. 0 is the end."""
        if self.evens_out and 2 * self.least_rows <= left and 0 < left - self.step_rows < self.least_rows:
            return -(-left // 2)  # so that the last step has a row for every rank
        return min(left, self.step_rows) if left >= self.least_rows else 0

    def steps(self, rows: int) -> tuple[int, int]:
        """This rank's batches for so many rows, and the rows that all ranks' batches hold."""
        batches = max(rows // self.step_rows - 1, 0)
        used = batches * self.step_rows
        while size := self.next_step(rows - used):
            batches += size > self.rank
            used += size
        return batches, used


def rank_batches(step: Step[SourceRows], sharing: Sharing, start: Position) -> Batches:
    if step.endless:
        return _endless(step, sharing, start)
    # A pass ends as it was begun, even if its rows have become countable since, or are no longer.
    if isinstance(step, SourceRows) and (
        start.spans is not None or (step.rows is not None and not start.row)
    ):
        return _counted(step, sharing, _shared_anew(start, sharing, step.rows or 0))
    return _uncounted(step, sharing, start._replace(ranks=sharing.virtual))


def _deal(cursors: Mapping[int, Cursor], virtual: int, start: int, stop: int) -> dict[int, list[Slice]]:
    """What each of these virtual ranks gives to a step, if it gives any."""
    counts = {index: dealt(stop, index, virtual) - dealt(start, index, virtual) for index in cursors}
    return {index: cursors[index].take(count) for index, count in counts.items() if count}


def _endless(step: Step[SourceRows], sharing: Sharing, at: Position) -> Batches:
    """Each virtual rank reads its own pieces. The position holds the others' bookmarks as last heard of."""
    virtual = sharing.virtual
    shares = list(at.shares or [(0, None, ())] * virtual)
    at = at._replace(ranks=virtual, shares=shares)
    sources = [replace(source, shares=share_out(source.source.pieces, virtual)) for source in step.sources]
    with ExitStack() as stack:
        cursors = {}
        for index in sharing.hosted:
            own = step.over(replace(source, share=index) for source in sources)
            shares[index] = past_changes(own, at, index)
            _, bookmark, starts = shares[index]
            chunks = with_phases(own, at, index, starts).read(0, dealt(at.row, index, virtual), bookmark)
            cursors[index] = stack.enter_context(closing(Cursor(chunks)))
        while True:
            row = at.row + sharing.step_rows
            given = _deal(cursors, virtual, at.row, row)
            for index in given:
                shares[index] = dealt(row, index, virtual), cursors[index].bookmark(), shares[index][2]
            at = at._replace(batches=at.batches + 1, row=row, shares=tuple(shares))
            yield [one for slices in given.values() for one in slices], at


def _counted(step: SourceRows, sharing: Sharing, at: Position) -> Batches:
    """Each virtual rank reads only its own stretch of the rows that are left."""
    spans = at.spans or ()
    total = _length(spans)
    usable = sharing.steps(total)[1]
    _report_dropped(total - usable, sharing)

    def chunks(index: int, taken: int) -> Chunks:
        for first, stop in _rest_of_share(spans, usable, taken, index, sharing.virtual):
            yield from step.read(at.pass_index, first, stop=stop)

    with ExitStack() as stack:
        cursors = {
            index: stack.enter_context(closing(Cursor(chunks(index, at.row)))) for index in sharing.hosted
        }
        while not at.finished and (size := sharing.next_step(total - at.row)) > sharing.rank:
            row = at.row + size
            given = _deal(cursors, sharing.virtual, at.row, row)
            at = at._replace(batches=at.batches + 1, row=row, finished=usable - row <= sharing.rank)
            yield [one for slices in given.values() for one in slices], at
        for cursor in cursors.values():
            cursor.ready()  # a piece checks its row count when it ends


def _shared_anew(at: Position, sharing: Sharing, rows: int) -> Position:
    """The position in a pass of known length, with the rows that are left cut for this sharing."""
    if at.spans is None:
        left = [(0, rows)]
    elif (at.step_rows, at.ranks) == (sharing.step_rows, sharing.virtual):
        return at
    else:
        total = _length(at.spans)
        usable = sharing._replace(step_rows=at.step_rows, virtual=at.ranks).steps(total)[1]
        rests = (_rest_of_share(at.spans, usable, at.row, index, at.ranks) for index in range(at.ranks))
        left = [*(span for rest in rests for span in rest), *_cut(at.spans, usable, total)]
    return at._replace(spans=left, row=0, ranks=sharing.virtual, step_rows=sharing.step_rows)


def batches_in_pass(at: Position, sharing: Sharing, rows: int) -> int:
    at = _shared_anew(at, sharing, rows)
    return at.batches + sharing.steps(_length(at.spans or ()) - at.row)[0]


def _rest_of_share(
    spans: Spans, usable: int, taken: int, index: int, virtual: int
) -> Iterator[tuple[int, int]]:
    first = _before(usable, index, virtual)
    return _cut(spans, first + dealt(taken, index, virtual), first + dealt(usable, index, virtual))


def _before(rows: int, index: int, count: int) -> int:
    """The rows that are dealt to the ranks before this one."""
    return rows // count * index + min(rows % count, index)


def _length(spans: Spans) -> int:
    return sum(stop - first for first, stop in spans)


def _cut(spans: Spans, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Rows `start` to `stop` of the spans laid end to end."""
    for first, last in spans:
        if max(start, 0) < min(stop, last - first):
            yield first + max(start, 0), min(first + stop, last)
        start -= last - first
        stop -= last - first


def _uncounted(step: Step[SourceRows], sharing: Sharing, at: Position) -> Batches:
    """Every rank reads all rows and keeps its part of each step: nothing else evens out the batches."""
    held: deque[Chunk] = deque()
    end = at.row
    with closing(step.read(at.pass_index, at.row, at.bookmark)) as chunks:
        while True:
            # One step more than needed is read, so that the last batches are known to be the last.
            while end < at.row + 2 * sharing.step_rows and (chunk := next(chunks, None)):
                held.append(chunk)
                end += chunk.table.num_rows
            size = sharing.next_step(end - at.row)
            if size <= sharing.rank:
                _report_dropped(end - at.row, sharing)
                return
            first = at.row + _before(size, sharing.rank, sharing.ranks)
            stop = first + dealt(size, sharing.rank, sharing.ranks)
            own = [
                Slice(table, max(first - row, 0), min(stop, row + table.num_rows) - max(first, row))
                for table, row, _ in held
                if first < row + table.num_rows and row < stop
            ]
            row = at.row + size
            while len(held) > 1 and held[1].row <= row:
                held.popleft()
            at = at._replace(
                finished=sharing.next_step(end - row) <= sharing.rank,
                batches=at.batches + 1,
                row=row,
                bookmark=held[0].bookmark_at(min(row, end - 1)),
            )
            yield own, at


def _report_dropped(rows: int, sharing: Sharing) -> None:
    if rows and sharing.rank == 0:
        if sharing.drop_last:
            log.info("rows left out of this pass: they do not fill a batch on every rank", rows=rows)
        else:
            log.warning(
                "rows left out of this pass: too few for every rank", rows=rows, ranks=sharing.virtual
            )
