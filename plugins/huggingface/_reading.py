"""The iterator over a stream: finds its start when first asked, and accounts for what it hands out."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, MutableMapping
from typing import Any, Generic, NamedTuple, TypeVar

from trainhooks import StateError

from ._pieces import Source
from ._state import Position, Signature
from ._tracker import Ledger, Tracker

T = TypeVar("T")


class Start(NamedTuple):
    source: Source
    position: Position
    rank: int
    ranks: int


class Reading(Generic[T]):
    def __init__(
        self,
        tracker: Tracker,
        signature: Signature,
        find_start: Callable[[], Start],
        read: Callable[[Start], Generator[tuple[T, Position], None, None]],
        on_end: Callable[[Start, int], None],
    ) -> None:
        self._tracker, self._ledger = tracker, Ledger(signature)
        self._find_start, self._read, self._on_end = find_start, read, on_end
        self._lock = threading.RLock()
        self._steps: Generator[tuple[T, Position], None, None] | None = None
        self._start: Start | None = None
        self._after: Position | None = None
        self._handed_out = 0
        self._early: list[T] = []  # the one batch that was taken before any epoch began
        tracker.watch(self)

    def __iter__(self) -> Reading[T]:
        return self

    def __next__(self) -> T:
        with self._lock:
            try:
                self._tracker.note_read(self._ledger)
                if not self._ledger.open:
                    raise StopIteration
                if self._early and self._tracker.training:
                    self._redo_early_batch()
                batch = self._advance()
            except BaseException:
                self.close()
                raise
            self._early = [batch] if self._handed_out == 1 and not self._tracker.in_run else []
            return batch

    def _advance(self) -> T:
        if self._start is None:
            self._start = self._find_start()
        at = self._after or self._start.position
        if self._steps is None and not at.finished:
            self._steps = self._read(self._start._replace(position=at))
        step = None if self._steps is None else next(self._steps, None)
        if step is None:
            self._on_end(self._start, self._handed_out)
            raise StopIteration
        batch, self._after = step
        self._ledger.pending.append(self._after)
        self._handed_out += 1
        return batch

    def _redo_early_batch(self) -> None:
        """Replace a prefetched batch that turns out to come from the wrong place.

        Lightning takes one batch from a stream without a length before it says whether the run
        continues an epoch, and asks for the second before it trains on the first.
        """
        (early,) = self._early
        start = self._find_start()
        if start == self._start or start.position.finished:
            return
        self.suspend()
        self._ledger.pending.clear()
        self._start, self._after, self._handed_out = start, None, 0
        _overwrite(early, self._advance())

    def suspend(self) -> None:
        """End the threads and processes. Asking for another batch starts them again."""
        with self._lock:
            steps, self._steps = self._steps, None
            if steps is not None:
                steps.close()

    def close(self) -> None:
        self._ledger.open = False
        self._early = []
        self.suspend()

    def __del__(self) -> None:
        self.close()


def _overwrite(batch: Any, right: Any) -> None:
    if isinstance(batch, MutableMapping):
        batch.clear()
        batch.update(right)
    elif isinstance(batch, list):
        batch[:] = right
    elif isinstance(batch, tuple):
        for part, right_part in zip(batch, right, strict=True):
            _overwrite(part, right_part)
    elif hasattr(batch, "set_"):  # a tensor
        batch.set_(right)
    else:
        raise StateError(
            "A batch was prefetched before this run said where it starts, and must be replaced. "
            f"Make the transform return a dict, a list or tensors, not a {type(batch).__name__}."
        )
