"""Data that can get to its place only by being read up to it."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import time
from collections.abc import Mapping
from typing import Any, TypeVar

from ..._values.errors import StateError
from ..._values.logging import get_logger
from .encoding import digest
from .generators import Snapshot, capture, find_generators, restore
from .loader import pass_counters_of, raise_counters
from .passes import ACCEPT, KEPT_BATCHES, Pass, Saved

T = TypeVar("T")

_PROBED_BATCHES = 4  # data that draws no random number for these is taken to draw none
_COMPARED_PARTS = 16
_PROGRESS_SECONDS = 10
_OTHER_NUMBERS = "the training data is an iterator, and draws other random numbers"
_OTHER_ROWS = (
    "the training data gives other batches than before the checkpoint, so rows would be lost or repeated. "
    f"Shuffle with a generator that the step does not use, {ACCEPT}"
)

log = get_logger("trainhooks")


class ReadAgainPass(Pass[T]):
    """Any other iterable that can start again. A resume reads up to its place, if it starts as it did."""

    kind = "iterable"

    def __init__(self, data: Any, bookmark: Any, spans_epochs: bool) -> None:
        super().__init__(data, bookmark, spans_epochs)
        self._own = find_generators(data=data)
        self._opening: Snapshot | None = None
        # Before the first batch and the latest ones, which may have been read ahead of a checkpoint.
        self._before: dict[int, Snapshot] = {}
        self._draws = False
        # The latest batch whose number is a power of two: that number, and a digest of each of its parts.
        self._check: tuple[int, list[int]] = (0, [])
        self._read_ahead: collections.deque[T] = collections.deque()  # by a resume
        self._has_persistent_workers = getattr(data, "persistent_workers", False)
        self._counters = pass_counters_of(data)
        self._passes_before: list[int] = []

    def _open(self, earlier: Saved | None) -> None:
        restore(earlier and earlier["own"], self._own)
        raise_counters(self._counters, [count + 1 for count in earlier["passes_before"]] if earlier else [])
        self._passes_before = [getattr(*counter) for counter in self._counters]
        self._opening = capture(self._own)
        self._batches = iter(self._data)

    def _fetch(self) -> T:
        if self._read_ahead:
            return self._read_ahead.popleft()
        if self.is_left_alone:
            return super()._fetch()
        number = self._handed + 1
        is_probe = number <= _PROBED_BATCHES
        if self._draws or is_probe:
            self._before[number] = capture(self._own)
            if not _leads_to_a_check(number - KEPT_BATCHES):
                self._before.pop(number - KEPT_BATCHES, None)
        batch = next(self._batches)
        if number == 1:
            batch = self._drop_claimed(batch)
            self._first = digest(batch)
        elif number >= _PROBED_BATCHES and number.bit_count() == 1:
            self._check = (number, _digests_of_parts(batch))
        if is_probe and not self._draws:
            self._draws = self._has_drawn_since(self._before[number])
        return batch

    def _has_drawn_since(self, snapshot: Snapshot) -> bool:
        now = capture(self._own)  # it has more generators if the data has imported torch
        return any(repr(state) != repr(now[name]) for name, state in snapshot.items())

    def _go_on(self, saved: Saved) -> None:
        if not self._is_the_same(saved):
            return
        bookmark = self._bookmark
        self._opening = saved["opening"]
        self._before = {int(number): snapshot for number, snapshot in saved["before"].items()}
        self._draws = saved["draws"]
        self._check = saved["check"]
        self._is_unread = False
        self._passes_before = saved["passes_before"]
        raise_counters(self._counters, [count + saved["is_read"] for count in self._passes_before])
        self._borrow_generators(self._opening)
        try:
            if not saved["is_read"]:
                self._batches = iter(self._data)
                with contextlib.suppress(StopIteration):
                    self._read_again(saved)
        finally:
            self.give_back_generators()
        bookmark.put_generators_back()
        if bookmark.restores_generators:
            restore(saved["own"], self._own)

    def _read_again(self, saved: Saved) -> None:
        bookmark = self._bookmark
        reported = time.monotonic()
        for number in range(1, saved["handed"] + 1):
            restore(self._before.get(number), self._own)
            batch = next(self._batches)
            if number == 1 and (bookmark.claimed is not None or not self._starts_again(batch, saved)):
                self.is_left_alone = True
                self._read_ahead.append(self._drop_claimed(batch))
                return
            if number == self._check[0] and bookmark.is_own_place:
                self._compare(batch)
            if number > saved["done"]:
                self._read_ahead.append(batch)
            if time.monotonic() > reported + _PROGRESS_SECONDS:
                reported = time.monotonic()
                log.warning("reading the data again up to the checkpoint", batch=number, of=saved["done"])

    def _compare(self, batch: T) -> None:
        """Other augmentation leaves some part as it was, such as the labels. Other rows do not."""
        alike = list(map(operator.eq, _digests_of_parts(batch), self._check[1]))
        if not all(alike):
            if not any(alike):
                raise StateError(_OTHER_ROWS)
            self._bookmark.say_inexact("the training data gives partly other batches when it is read again")

    def _starts_again(self, first: T, saved: Saved) -> bool:
        if self._bookmark.is_own_place and digest(first) != self._first:
            self._bookmark.say_inexact("the training data starts with another batch now, so it is left alone")
            return False
        return True

    def _details(self, done: int, is_read: bool, doubts: list[str]) -> Saved:
        if self._has_persistent_workers:
            doubts.append("the persistent workers of an iterable dataset start with new generators")
        for_checks = [
            n for n in self._before if _leads_to_a_check(n) and n > self._check[0] - _PROBED_BATCHES
        ]
        wanted = [1, *for_checks, *range(done, self._handed + 1)] if self._draws and not is_read else []
        now = capture(self._own)
        return {
            "handed": self._handed,
            "opening": None if is_read else self._opening,
            "before": {number: self._before[number] for number in wanted if number in self._before},
            "draws": self._draws,
            "check": self._check,
            "passes_before": self._passes_before,
            "own": {name: now[name] for name in self._own},
        }


class IteratorPass(ReadAgainPass[T]):
    """A bare iterator, such as `enumerate(loader)`. It is left alone unless it plainly starts again."""

    kind = "iterator"

    def _starts_again(self, first: T, saved: Saved) -> bool:
        bookmark = self._bookmark
        is_at_start = bookmark.is_own_place and digest(first) == self._first
        if not (is_at_start and saved["done"]):
            if not is_at_start and self._draws:
                bookmark.say_inexact(_OTHER_NUMBERS)
            return is_at_start
        # Batches that are all alike, or made of random numbers alone, do not tell where they stand.
        restore(self._before.get(1), self._own)
        before = capture(self._own)
        second = list(itertools.islice(self._batches, 1))
        self._batches = itertools.chain(second, self._batches)
        is_at_start = any(digest(batch) != self._first for batch in second)
        if self._has_drawn_since(before) and not (is_at_start and saved["done"] > 1):
            bookmark.say_inexact(_OTHER_NUMBERS)
        if is_at_start and not bookmark.has_every_rank:
            raise StateError(
                "an iterator starts at the epoch's first batch again, and the other ranks' places were not "
                "saved, so rows would be repeated: pass the loader itself"
            )
        return is_at_start


def _leads_to_a_check(number: int) -> bool:
    """Data that reads ahead draws for a batch some batches before it hands that one out."""
    return any((number + ahead).bit_count() == 1 for ahead in range(_PROBED_BATCHES))


def _digests_of_parts(batch: Any) -> list[int]:
    parts = batch if isinstance(batch, list | tuple) else [batch]
    if isinstance(batch, Mapping):
        parts = list(batch.values())
    return [digest(part) for part in parts[:_COMPARED_PARTS]]
