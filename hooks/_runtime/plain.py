"""The generators that a plain training loop iterates over."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from time import perf_counter
from typing import Any, Protocol, TypeVar

from .counters import IN_BATCH, OUTSIDE, READ, Counters
from .run import Run

T = TypeVar("T")


class Events(Protocol):
    """The generators report to a `Loop` as any adapter does."""

    def start_epoch(self) -> None: ...

    def hears(self, hook: str) -> bool: ...

    def report_wait(self, seconds: float) -> None: ...

    def report_batch(self, batch: Any) -> None: ...

    def end_iteration(self) -> bool: ...

    def end_epoch(self) -> None: ...

    def should_stop(self) -> bool: ...


class PlainLoop:
    def __init__(self, run: Run, counters: Counters) -> None:
        self._run, self._counters = run, counters
        self._plans_length = run.total_iterations is None
        self._last_epoch = 0  # that `epochs` will yield
        self._in_hand: list[Any] = []  # the batch in the loop's body, if a plugin wants it
        self.left_early = False
        self._own_epoch = 0  # the last one that `iterations` started by itself
        self._epoch_read = 0  # the last one in which it was called

    def epochs(self, loop: Events, count: int) -> Iterator[int]:
        self.left_early, self._last_epoch = True, count
        while not loop.should_stop() and self._counters.next_epoch <= count:
            loop.start_epoch()
            yield self._counters.epoch
            loop.end_epoch()
        self.left_early = False

    def iterations(self, loop: Events, batches: Iterable[T]) -> Iterator[T]:
        counters = self._counters
        if counters.phase is not OUTSIDE and counters.epoch == self._own_epoch:  # left with a `break`
            loop.end_epoch()
        if is_own_epoch := counters.phase is OUTSIDE:
            if loop.should_stop():
                return
            loop.start_epoch()
            self._own_epoch = counters.epoch
        progress = counters.progress
        done = 0 if counters.epoch == self._epoch_read else counters.batches_at_entry
        batches, count = _remainder(batches, done)
        last = None if count is None else progress.iteration + count
        self._epoch_read, progress.epoch_finished = counters.epoch, False
        if self._plans_length and count is not None:
            later_epochs = max(self._last_epoch - counters.epoch, 0)
            self._run.total_iterations = progress.iteration + count + later_epochs * (done + count)
        keeps_batches = loop.hears("on_batch")
        if not loop.should_stop():
            for batch in _timed(batches, loop) if loop.hears("on_data_wait") else batches:
                counters.phase = IN_BATCH
                if keeps_batches:
                    self._in_hand = [batch]
                yield batch
                if counters.phase is IN_BATCH:
                    if keeps_batches:
                        self.report_batch(loop)
                    loop.end_iteration()
                if loop.should_stop():
                    progress.epoch_finished = progress.iteration == last
                    break
            else:
                progress.epoch_finished = True
        if counters.phase is not OUTSIDE:
            counters.phase = READ
        if is_own_epoch:
            loop.end_epoch()

    def report_batch(self, loop: Events) -> None:
        if self._in_hand:
            loop.report_batch(self._in_hand.pop())


def _timed(batches: Iterable[T], loop: Events) -> Iterator[T]:
    began = perf_counter()
    for batch in batches:
        loop.report_wait(perf_counter() - began)
        yield batch
        began = perf_counter()


def _remainder(batches: Iterable[T], done: int) -> tuple[Iterable[T], int | None]:
    """What is left of an epoch's data after `done` batches, and how many that is if known."""
    try:
        left = max(len(batches) - done, 0) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over data of unknown length
        left = None
    if not done or left is None:
        return batches, left
    # Anything but a sequence may have found its own place, as our streams do.
    return islice(batches, done, None) if isinstance(batches, Sequence) else islice(batches, left), left
