"""The generators that a plain training loop iterates over."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

from .state import IN_BATCH, OUTSIDE, READ, RunState

T = TypeVar("T")


class PlainLoop:
    """It reports to the `Loop` that it is given as any adapter does."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._plans_length = state.total_iterations is None
        self._last_epoch = 0  # that `epochs` will yield
        self._own_epoch = 0  # the last one that `iterations` started by itself
        self._reads = (0, 0)  # the last epoch in which `iterations` was called, and how often before
        self._in_hand: list[Any] = []  # the batch in the loop's body, if a plugin wants it
        self.begins_after = 0  # the iteration before the first batch of the data in hand
        self.left_early = False

    def epochs(self, loop: Any, count: int) -> Iterator[int]:
        self.left_early = True
        self._last_epoch = count
        while not loop.should_stop() and self._state.next_epoch <= count:
            loop.start_epoch()
            yield self._state.epoch
            loop.end_epoch()
        self.left_early = False

    def iterations(self, loop: Any, data: Iterable[T]) -> Iterator[T]:
        state = self._state
        if state.phase is not OUTSIDE and state.epoch == self._own_epoch:  # left with a `break`
            loop.end_epoch()
        is_own_epoch = state.phase is OUTSIDE
        if is_own_epoch:
            if loop.should_stop():
                return
            loop.start_epoch()
            self._own_epoch = state.epoch
        if not state.stopping:
            state.epoch_finished = False
        if not loop.should_stop():
            self._reads = state.epoch, self._reads[1] + 1 if self._reads[0] == state.epoch else 0
            opened = loop.open(data, slot=self._reads[1])
            try:
                state.epoch_finished = yield from self._batches(loop, opened)
            finally:
                opened.release()
        if state.phase is not OUTSIDE:
            state.phase = READ
        if is_own_epoch:
            loop.end_epoch()
        if state.epoch_finished and state.shared:
            loop.should_stop(sync=True)  # rank 0 may save alone before the epoch is left

    def _batches(self, loop: Any, opened: Any) -> Generator[Any, None, bool]:
        """Returns whether they ran out."""
        state = self._state
        began = perf_counter()
        self.begins_after = opened.begins_after
        left = opened.batches_left
        last = None if left is None else state.finished + left
        if self._plans_length and last is not None:
            state.total_iterations = last + max(self._last_epoch - state.epoch, 0) * opened.whole_length
        batches = islice(opened, left) if opened.is_left_alone else opened
        is_timed = loop.hears("on_data_wait")
        is_shown = loop.hears("on_batch") or loop.hears("on_batch_start")
        for batch in batches:
            if is_timed:
                loop.report_wait(perf_counter() - began)
            state.phase = IN_BATCH
            if is_shown:
                self._in_hand = [batch]
                loop.start_batch(batch)
            yield batch
            if state.phase is IN_BATCH:
                self.end_batch(loop)
            # A stop on the last batch waits for the rest of the epoch.
            if (state.finished != last or not state.stop_saves) and loop.should_stop():
                return False
            if is_timed:
                began = perf_counter()
        return True

    def end_batch(self, loop: Any) -> None:
        if self._in_hand:
            loop.report_batch(self._in_hand.pop())
        loop.end_iteration()
