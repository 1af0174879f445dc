"""One pass over training data: what is noted while it is read, and what every kind does at a resume."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from ..._values.errors import StateError, describe
from ..._values.secrets import redact
from .generators import Snapshot, capture, restore

T = TypeVar("T")
Saved = dict[str, Any]

# A checkpoint may stand this many batches back, at the last update.
KEPT_BATCHES = 256
ACCEPT = "resume from an epoch's end, or accept that with Hooks(exact_resume=False)"


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:  # a DataLoader over data of unknown length has `__len__` too
        return None


class Pass(Generic[T]):
    """An iterator from `loop.open`. This class leaves its data alone; each subclass knows one kind.

    Attributes:
        length: The batches in a whole pass, if that is known.
        batches_left: Those that it had left when it was opened.
        is_left_alone: Whether it goes on from a checkpoint, wherever the data itself starts.
    """

    kind = "other"

    def __init__(self, data: Any, bookmark: Any, spans_epochs: bool) -> None:
        self.length = length_of(data)
        self.whole_length = self.length  # more than that if the user has skipped the finished batches
        self.batches_left = self.length
        self.is_left_alone = False
        self.spans_epochs = spans_epochs
        self.begins_after: int = bookmark.state.finished  # the iteration before its first batch
        self.has_ended = False
        self.is_over = False  # whether a resume starts the next pass
        self._data = data
        self._bookmark = bookmark
        self._handed = 0  # counted from the pass's start, also after a resume
        self._batches: Iterator[T] = iter(())
        self._is_unread = True
        self._first: int | None = None  # a digest of how it starts
        self._previous: Pass[T] | None = None
        self._saved: Saved | None = None  # what it went on from
        self._own: dict[str, Any] = {}  # the generators that the data holds
        self._before_first: Snapshot | None = None
        self._set_aside: Snapshot | None = None

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        try:
            batch = self._fetch()
        except StopIteration:
            self.has_ended = True
            raise
        self._handed += 1
        return batch

    def __reduce__(self) -> tuple[Any, ...]:
        return iter, ((),)  # a framework's iterators may go with a copy of its trainer

    @property
    def handed(self) -> int:
        return self._handed

    def start(self, previous: Pass[T] | None, saved: Saved | None) -> None:
        if previous is not None:
            self._follow(previous)
            # It may be the first to start the workers, or another object than the one that was resumed.
            saved = previous._saved and {**previous.describe(self.begins_after, []), "is_over": True}
        if saved and not saved["is_over"]:
            self._saved = saved
            self._first = saved.get("first")
            self._stand_at(saved["done"])
            self._go_on(saved)
        else:
            self._bookmark.put_generators_back()
            self._open(saved if saved and saved["kind"] == self.kind else None)

    def describe(self, iteration: int, doubts: list[str]) -> Saved:
        """What a resume needs to go on after `iteration`. What it cannot get exact goes into `doubts`."""
        if iteration < self.begins_after and self._previous is not None:
            return self._previous.describe(iteration, doubts)
        done = min(max(iteration - self.begins_after, 0), self.handed)
        is_over = self.is_over or (self.has_ended and self._bookmark.state.epoch_finished)
        facts = {
            "kind": self.kind,
            "done": done,
            "length": self.whole_length,
            "first": self._first,
            "is_over": is_over,
        }
        if self.is_left_alone:
            return {**facts, "kind": None}
        is_read = done == self.whole_length or (self.has_ended and done == self.handed)
        try:
            return {**facts, "is_read": is_read, **self._details(done, is_over or is_read, doubts)}
        except Exception as error:  # the model's checkpoint is worth more than the place in the data
            doubts.append(f"the place in the training data could not be saved: {redact(describe(error))}")
            return {**facts, "kind": None}

    def release(self) -> None:
        """Drop the iterator as its reader has, so that workers end and a stream sees it closed."""
        self._batches = iter(())
        self._data = None

    def give_back_generators(self) -> None:
        snapshot = self._set_aside
        self._set_aside = None
        restore(snapshot, self._own)

    # What each kind of data does in its own way

    def _open(self, earlier: Saved | None) -> None:
        """Start at the first batch. `earlier` describes the pass before, if a resume lies in between."""
        self._batches = iter(self._data)

    def _go_on(self, saved: Saved) -> None:
        self._leave_alone(saved)

    def _details(self, done: int, is_read: bool, doubts: list[str]) -> Saved:
        return {}

    def _fetch(self) -> T:
        return self._fetch_first() if self._is_unread else next(self._batches)

    def _fetch_first(self) -> T:
        """It may settle the order of data that is left alone, so it draws as at the epoch's start."""
        bookmark = self._bookmark
        self._is_unread = False
        self._borrow_generators(self._before_first)
        try:
            batch = self._drop_claimed(next(self._batches))
            if self._set_aside and repr(capture({})) != repr(self._before_first):
                bookmark.say_inexact("the training data is left alone, and draws other random numbers")
        finally:
            self.give_back_generators()
        return batch

    # What they share

    def _follow(self, previous: Pass[T]) -> None:
        previous._previous = None
        if (previous.has_ended or previous.handed == previous.length) and not previous.is_over:
            # Some of its batches may still wait for their step, or for their update.
            self.begins_after = max(self.begins_after, previous.begins_after + previous.handed)
            self._previous = previous

    def _stand_at(self, done: int) -> None:
        self._handed = done
        self.begins_after = self._bookmark.state.finished - done
        self.batches_left = None if self.length is None else max(self.length - done, 0)

    def _borrow_generators(self, snapshot: Snapshot | None) -> None:
        """Draw as from `snapshot` until `give_back_generators`."""
        if snapshot:
            self._set_aside = self._set_aside or capture(self._own)
            restore(snapshot, self._own)

    def _is_moved_on(self, saved: Saved) -> bool:
        """Whether the data has just the batches that are left, since the user has skipped the others."""
        return bool(saved["done"] and saved["length"]) and self.length == saved["length"] - saved["done"]

    def _is_the_same(self, saved: Saved) -> bool:
        """Whether it is the data that was saved, whole. If not, it has been left alone."""
        if saved["kind"] == self.kind and saved["length"] == self.length:
            return True
        if saved["kind"] and not self._is_moved_on(saved):
            self._bookmark.say_inexact(
                "the training data has another length or kind now, so it is left alone"
            )
        self._leave_alone(saved)
        return False

    def _leave_alone(self, saved: Saved) -> None:
        self.is_left_alone = True
        if self._is_moved_on(saved):
            self.batches_left = self.length
            self.whole_length = saved["length"]
        self._batches = iter(self._data)
        self._before_first = capture({}) if self._bookmark.is_putting_back else None
        self._bookmark.put_generators_back()

    def _drop_claimed(self, batch: T) -> T:
        """A stream inside the data may have started at an earlier place, and said so."""
        bookmark = self._bookmark
        try:
            while bookmark.batches_to_drop:
                bookmark.batches_to_drop -= 1
                batch = next(self._batches)
        except StopIteration:
            if bookmark.batches_to_drop and not self.spans_epochs:
                raise StateError(
                    "the data ends before the checkpoint's place: resume with the same data"
                ) from None
            raise
        return batch
