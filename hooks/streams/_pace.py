"""How many of the batches that an iterator has handed out training has finished.

Between a stream and the loop lies the user's own code, which may join batches into one step or read ahead.
If the framework has fetched F items and the stream has given R batches, R = F * pace + read-ahead. Two
values of F settle both. Reads that fit no such line are judged by their lead, R - F.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from ._state import Doubt, Position, Signature

KEPT_POSITIONS = 65_536  # nobody takes from a validation's ledger; no prefetcher comes near this
LONGEST_THREAD_LEAD = 256
SETTLED_AFTER = 2  # steps of one batch each


class Count(NamedTuple):
    batches: int = 0
    pace: int | None = None  # batches a step, once that is established
    doubt: Doubt | None = None


class Pace:
    """Follows the reads from one iteration's end to the next."""

    def __init__(self) -> None:
        self.expected: int | None = None  # the pace of an earlier pass or run
        self.steps = self._fetched = self._read = 0
        self._most = 0  # the highest pace that the first reads allow
        self._rate: float | None = None  # batches for each item since then; 0 once it has varied
        # For a prefetcher that works in bursts: its first lead, and what was left when it last read on.
        self._first_lead = self._refilled_at = 0
        self._paused = False
        # For one that fills up slowly: the items of one batch each since then, or None after other reads.
        self._level: int | None = 0
        self.fills = False  # in this pass, or in an earlier pass or run
        # For a stream that only some steps draw on: the sizes of the draws, and R for each recent F.
        self._skipped = False
        self._draws: set[float] = set()
        self._read_at: dict[int, int] = {}

    def count(self, read: int, ahead: int, *, ended: bool) -> Count:
        """One more step is finished. `ahead` is the items that the framework holds for later steps."""
        self.steps += 1
        fetched = self.steps + ahead
        if fetched > self._fetched:
            self._note(fetched - self._fetched, read - self._read, ended)
            self._fetched, self._read, self._read_at[fetched] = fetched, read, read
        at_this_step = self._read_at.pop(self.steps, None)
        if self._skipped:
            known = at_this_step is not None and len(self._draws) == 1
            return Count(at_this_step or 0) if known else Count(read, None, "unknown")
        if self.fills:
            pace: int | None = 1
        elif self._rate is None:
            pace = 1 if self._most <= 1 else self.expected
            if pace is None or (pace > max(self._most, 1) and not ended):
                return Count(min(self.steps, read), None, "unconfirmed")
        elif self._rate:
            pace = int(self._rate)
        elif read - fetched <= self._first_lead or (self._paused and self._refilled_at <= self._first_lead):
            pace = 1
        else:
            return Count(read, None, "unknown")
        return Count(min(self.steps * (pace or 1), read), pace)

    def _note(self, items: int, batches: int, ended: bool) -> None:
        rate, lead = batches / items, self._read - self._fetched
        if not self._fetched:
            self._most, self._first_lead = batches // items, batches - items
        elif ended and rate <= (self._rate or self.expected or 1):
            return  # the last step of a pass may be short, and a prefetcher has no more to read
        else:
            steady = self._rate in (None, rate) and rate.is_integer() and rate <= self._most
            cut_short = ended and self._rate is None and rate < self._most
            self._rate = rate if steady and not cut_short else 0
            self._paused |= rate < 1
            if rate > 1:
                self._refilled_at = lead
            if self._level is not None and rate == 1:
                self._level += items
                self.fills |= self._level >= SETTLED_AFTER and lead > self._first_lead
            elif self._level or rate < 1:
                self._level, self.fills = None, False
        self._skipped |= lead + batches < items and not ended
        if batches and len(self._draws) < 2:
            self._draws.add(max(rate, 1))


class Ledger:
    """The position after each batch that one iterator has handed out. It outlives the iterator."""

    def __init__(self, signature: Signature, metrics: Callable[[Position], dict[str, float]] | None) -> None:
        self.signature, self.metrics = signature, metrics
        self.open = True
        self.read_between_epochs = False
        self.pace, self.count = Pace(), Count()
        self.clear()

    def clear(self) -> None:
        self.handed_out = 0
        self._positions: dict[int, Position] = {}
        self._inherited = 0  # an earlier iterator's batches, which are numbered up to 0 here
        self._thread: int | None = None

    def hand_out(self, position: Position) -> None:
        self._positions[self.handed_out + 1] = position
        self._positions.pop(self.handed_out - KEPT_POSITIONS, None)
        self._thread = threading.get_ident()
        self.handed_out += 1

    @property
    def pending(self) -> int:
        return self._inherited + self.handed_out - self.count.batches

    @property
    def last(self) -> Position | None:
        return self._positions.get(self.handed_out)

    @property
    def ended(self) -> bool:
        return not self.open or ((last := self.last) is not None and last.finished)

    def follow(self, earlier: Ledger) -> None:
        """Go on with the count of the last pass's iterator, some of whose batches are still unfinished."""
        self.pace, self.count = earlier.pace, earlier.count
        self._inherited = earlier._inherited + earlier.handed_out
        for back in range(earlier.pending + 1):
            if position := earlier._positions.get(earlier.handed_out - back):
                self._positions[-back] = position

    def finish_step(self, ahead: int | None) -> Position | None:
        """The position that training has reached, if this step has moved it."""
        before, read = self.count, self._inherited + self.handed_out
        if ahead is not None and self._thread == threading.get_ident():
            self.count = self.pace.count(read, ahead, ended=self.ended)
        else:
            # Neither a thread's timing nor an unknown framework's reads say anything about the pace.
            self.pace.steps += 1
            runs_away = ahead is not None and self.pending > ahead + LONGEST_THREAD_LEAD
            self.count = Count(min(before.batches + 1, read), None, "unconfirmed" if runs_away else None)
        self._positions.pop(min(self.pace.steps, self.count.batches) - self._inherited - 1, None)
        return None if self.count == before else self._positions.get(self.count.batches - self._inherited)
