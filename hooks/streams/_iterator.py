"""The iterator over a stream: finds its start when first asked, and accounts for what it hands out."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, MutableMapping
from typing import Any, Generic, NamedTuple, TypeVar

from trainhooks import StateError

from ._order import SourceRows
from ._pace import Ledger
from ._positions import PositionStore
from ._sharing import Sharing
from ._state import Position
from ._step import Step

T = TypeVar("T")


class Start(NamedTuple):
    step: Step[SourceRows]
    sharing: Sharing
    position: Position


class StreamIterator(Generic[T]):
    def __init__(
        self,
        store: PositionStore,
        ledger: Ledger,
        find_start: Callable[[], Start],
        read: Callable[[Start], Generator[tuple[T, Position], None, None]],
        on_end: Callable[[Start, bool], None],
    ) -> None:
        self._store, self._ledger = store, ledger
        self._find_start, self._read, self._on_end = find_start, read, on_end
        self._lock = threading.RLock()
        self._batches: Generator[tuple[T, Position], None, None] | None = None
        self._start: Start | None = None
        self._early: list[T] = []  # the one batch that was taken before any epoch began
        store.iterators.add(self)

    def __iter__(self) -> StreamIterator[T]:
        return self

    def __next__(self) -> T:
        with self._lock:
            try:
                self._store.note_read(self._ledger)
                if not self._ledger.open:
                    raise StopIteration
                if self._early and self._store.training:
                    self._redo_early_batch()
                batch = self._advance()
            except BaseException:
                self.close()
                raise
            self._early = [batch] if self._ledger.handed_out == 1 and not self._store.in_run else []
            return batch

    def _advance(self) -> T:
        if self._start is None:
            self._start = self._find_start()
        at = self._ledger.last or self._start.position
        if self._batches is None and not at.finished:
            self._batches = self._read(self._start._replace(position=at))
        found = None if self._batches is None else next(self._batches, None)
        if found is None:
            self._store.note_end(self._ledger, self._start.position)
            if self._ledger.handed_out or not self._start.position.batches:
                self._on_end(self._start, not self._ledger.handed_out)
            raise StopIteration
        batch, after = found
        self._ledger.hand_out(after)
        return batch

    def _redo_early_batch(self) -> None:
        """Replace a prefetched batch that turns out to come from the wrong place.

        A framework may take one batch from a stream without a length before it says whether the run
        continues an epoch. It asks for the second before it trains on the first.
        """
        (early,) = self._early
        start = self._find_start()
        if start == self._start or start.position.finished:
            return
        self.suspend()
        self._ledger.clear()
        self._start = start
        _overwrite(early, self._advance())

    def suspend(self) -> None:
        """End the threads and processes. Asking for another batch starts them again."""
        with self._lock:
            batches, self._batches = self._batches, None
            if batches is not None:
                batches.close()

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
