"""How many of the batches that a stream has handed out training has finished.

Between a stream and the loop lies the user's own code, which may read ahead, join batches or split them.
The count is known if a batch arrives as it was handed out, if the user has declared the batches that a step
takes, or if the reads on the training thread keep one pace. Otherwise it is not known.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from .._state import Position, Progress, Signature

LONGEST_LEAD = 4096  # the batches whose positions are kept until training has them
LEAD_STEPS = 4  # uneven steps may look like a steady lead, but rarely for so long
TRIAL_STEPS = 64  # a prefetcher that fills up slowly looks like several batches a step, but not for so long

_CONTAINERS = dict, list, tuple, Mapping


def tensors_in(batch: Any) -> Iterator[Any]:
    """The tensors, arrays and tables in a batch, by which it is known again."""
    if hasattr(batch, "shape") and type(batch).__weakrefoffset__:
        yield batch
    elif isinstance(batch, _CONTAINERS):
        for part in islice(batch.values() if isinstance(batch, Mapping) else batch, 16):
            yield from tensors_in(part)


@dataclass(eq=False)
class Ledger:
    """What one iterator has handed out. It outlives the iterator."""

    signature: Signature
    per_step: int | None
    start: Position = Position()  # noqa: RUF009 (it is a tuple)
    metrics: Callable[[Position], dict[str, float]] | None = None
    open: bool = True
    exhausted: bool = False
    thread: int | None = None  # that read it last
    handed_out: int = 0
    last: Position | None = None
    # Each batch's number, the position after it, and a weak reference to one of its tensors.
    batches: deque[tuple[int, Position, Any]] = field(default_factory=lambda: deque(maxlen=LONGEST_LEAD))
    # What the store notes.
    noted: int = 0  # the batches handed out by the last step's end
    first_read_at: int | None = None  # the iteration, in an epoch
    leads_epoch: bool = False  # whether that read was for the epoch's first batch
    is_familiar: bool = False  # whether its stream has fed training before
    resumes: Progress | None = None  # what it goes on from

    @property
    def may_feed(self) -> bool:
        """A prefetcher may use up the rest of a pass before the first step."""
        return self.handed_out > 0 and (self.open or self.is_familiar)

    def hand_out(self, batch: Any, position: Position) -> None:
        tensor = next(tensors_in(batch), None)
        self.thread = threading.get_ident()
        self.last = position
        self.batches.append((self.handed_out + 1, position, None if tensor is None else weakref.ref(tensor)))
        self.handed_out += 1


class Track:
    """One stream that feeds training, since the user's code opened it. It may span several passes."""

    def __init__(self, ledger: Ledger, steps: int, *, beside: bool, uneven: bool) -> None:
        replay = ledger.resumes and ledger.resumes.replay
        self.ledger = ledger
        self.start = ledger.start
        self.beside = beside  # whether it is read by the steps themselves, or only for later ones
        self.steps = steps + (replay.steps if replay else 0)
        self.read = 0  # the batches handed out
        self.finished = 0  # those of them that training has finished, when that was last known
        # The batches read for each item that the framework fetches; 0 if that varies.
        self.pace: float | None = 0 if uneven or (replay and replay.uneven) else None
        self.lead = 0  # those read beyond that, if the pace is what gave the count
        self._earlier = 0  # the batches of the iterators before this one
        self._positions = {0: ledger.start}  # after each batch from `finished` on
        # The batches that have yet to arrive, for as long as they arrive as they were handed out.
        self._unseen: deque[tuple[int, Any]] | None = None if replay and replay.steps > 1 else deque()
        self._was_replayed = bool(replay)  # so the reads of its first steps are known only as a sum
        self._gaps = 0
        self._fetched = 0
        self._first: tuple[int, int] | None = None  # the items fetched and the batches read at the first look
        self._read_for: dict[int, int] = {}  # the batches read, by the number of items fetched

    @property
    def ended(self) -> bool:
        return not self.ledger.open or bool(self.ledger.last and self.ledger.last.finished)

    @property
    def on_this_thread(self) -> bool:
        return self.ledger.thread == threading.get_ident()

    def is_used_up(self) -> bool:
        self._collect()
        return self.finished == self.read

    def _collect(self) -> None:
        while self.ledger.batches:
            number, position, tensor = self.ledger.batches.popleft()
            self.read = self._earlier + number
            self._positions[self.read] = position
            self._positions.pop(self.read - LONGEST_LEAD, None)
            if self._unseen is not None:
                self._unseen.append((self.read, tensor))

    def follow(self, ledger: Ledger) -> None:
        """The same code goes on with the next pass."""
        self._collect()
        self._earlier = self.read
        self.ledger = ledger

    def count(self, ahead: int, tensors: Collection[Any], read_in_step: bool | None) -> int | None:
        """One more step is over, on these `tensors`. The framework holds `ahead` more for later steps."""
        self._collect()
        self.steps += 1
        if self.steps + ahead > self._fetched:
            self._note_pace(self.steps + ahead)
        self._read_for.pop(self.steps - 1, None)
        self.lead = 0
        arrived = self._arrived(tensors)
        if arrived and not (read_in_step and self.on_this_thread):
            return arrived
        if self.ledger.per_step:
            return min(self.steps * self.ledger.per_step, self.read)
        if self.ended and self.finished == self.read:
            return self.read
        if (
            self.pace is None
            and self.on_this_thread
            and self._first
            and self._first[1] in (self._first[0], 1)
        ):
            return min(self.steps, self.read)
        if self.pace and self._first:
            self.lead = int(self._first[1] - self._first[0] * self.pace)
            if self.steps >= LEAD_STEPS or (self.lead <= 0 and not self._was_replayed):
                return min(int(self.steps * self.pace), self.read)
        return None

    def _note_pace(self, fetched: int) -> None:
        rate = (self.read - self._read_for.get(self._fetched, 0)) / (fetched - self._fetched)
        self._fetched = fetched
        self._read_for[fetched] = self.read
        if not self.on_this_thread:
            self.pace = 0  # a thread's timing says nothing
        if self._first is None:
            self._first = fetched, self.read
        elif not self.ended or rate > (self.pace or 1):  # the last step of a pass may be short
            most = max(self._first[1] // self._first[0], 1)
            fits = rate == most if self.ended else rate.is_integer() and rate <= most
            self.pace = rate if self.pace == rate or (self.pace is None and fits) else 0

    def _arrived(self, tensors: Collection[Any]) -> int | None:
        """The number of the batch with one of the tensors, if no older one is still held."""
        unseen = self._unseen
        if unseen is None:
            return None
        expected = unseen[0][0] if unseen else 0
        while unseen and (unseen[0][1] is None or unseen[0][1]() is None):
            unseen.popleft()
        held = set(map(id, tensors))
        found = [number for number, tensor in islice(unseen, 2) if tensor and id(tensor()) in held]
        if found and found == [unseen[0][0]]:
            # Batches may be skipped once. Code that keeps dropping some may have a state of its own.
            self._gaps += found[0] != expected
            if self._gaps < 2:
                return unseen.popleft()[0]
        self._unseen = None
        return None

    def read_for_step(self) -> int | None:
        """The batches that had been read once the last step's item was fetched, if that is known."""
        return self._read_for.get(self.steps) if self.on_this_thread else None

    def settle(self, count: int | None) -> Position | None:
        """The position after so many finished batches."""
        if count is None or count not in self._positions:
            return None
        for number in range(self.finished, count):
            self._positions.pop(number, None)
        self.finished = count
        return self._positions[count]

    def roughly(self) -> Position:
        """Where a new iterator goes on, if the count is not known. It is the same on every rank."""
        number = self.read if self.on_this_thread else min(self.steps, self.read)
        return self._positions.get(number) or self._positions[self.read]

    def least_reads(self) -> tuple[int, int] | None:
        """What a resumed run must show, if the count rests on a pace that may have another meaning.

        Batches that were skipped once look like a lead, and a first step may have used part of its batch.
        """
        is_young = (self.pace is None and not self.beside) or (
            (self.pace or 0) > 1 and self.steps < TRIAL_STEPS
        )
        is_certain = self.ledger.per_step or self._unseen is not None
        return (
            (int(self.pace or 1), max(self.lead, 0))
            if not is_certain and (is_young or self.lead > 0)
            else None
        )

    def belies_resume(self, one_each: bool) -> bool:
        saved = self.ledger.resumes
        if not (saved and saved.least_reads and self.on_this_thread) or self.ended:
            return False
        pace, lead = saved.least_reads
        is_excused = not saved.replay and (self.ledger.per_step or (one_each and (pace, lead) == (1, 0)))
        falls_short = self.read < self._fetched * pace + lead
        turned_uneven = bool(pace) and self.pace == 0 and self._unseen is None
        return not is_excused and self.steps <= TRIAL_STEPS + lead and (falls_short or turned_uneven)
