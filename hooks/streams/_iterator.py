"""The iterator over a stream: finds its start when first asked, and accounts for what it hands out."""

import threading
from collections.abc import Callable, Generator
from typing import Any

from ._feed import Feed, Start
from ._positions.pace import Ledger
from ._positions.store import PositionStore
from ._state import Position
from ._steps.source import SourceRows

Read = Callable[[Start], Generator[tuple[Any, Position], None, None]]


class StreamIterator:
    def __init__(
        self, feed: Feed, store: PositionStore, read: Read, idle_passes: list[int], *, counts: bool
    ) -> None:
        self._feed = feed
        self._store = store
        self._read = read
        self._idle_passes = idle_passes
        self._counts = counts  # whether a pass outside a run counts as an epoch
        self._ledger = Ledger(feed.signature, feed.per_step)
        self._lock = threading.RLock()
        self._batches: Generator[tuple[Any, Position], None, None] | None = None
        self._start: Start | None = None
        store.iterators.add(self)
        store.register(feed.signature)

    def __iter__(self) -> "StreamIterator":
        return self

    def __next__(self) -> Any:
        with self._lock:
            try:
                self._store.note_read(self._ledger)
                if not self._ledger.open:
                    raise StopIteration
                return self._advance()
            except BaseException:
                self.close()
                raise

    def _advance(self) -> Any:
        ledger = self._ledger
        if self._start is None:
            self._start = self._feed.find_start(self._store, self._idle_passes[0])
            ledger.start = self._start.position
            ledger.metrics = None if isinstance(self._start.step, SourceRows) else self._start.metrics
        at = ledger.last or ledger.start
        if self._batches is None and not at.finished:
            self._batches = self._read(self._start._replace(position=at))
        for batch, after in self._batches or ():
            ledger.hand_out(batch, after)
            return batch
        self._store.note_end(ledger)
        sharing = self._start.sharing
        is_epoch = self._store.training or self._counts
        if is_epoch and not at.batches and not (sharing.keep_all and sharing.rank):
            needed = sharing.least_rows
            lack = f"fewer than the {needed} rows that one step needs" if needed > 1 else "no rows"
            raise ValueError(
                f"Stream {ledger.signature.name!r} gives an empty epoch: it has {lack}. "
                "Check its files, its filters and drop_last."
            )
        # Without a run nothing else counts epochs, and each must still be shuffled anew.
        self._idle_passes[0] += self._counts and not self._store.in_run and bool(ledger.handed_out)
        raise StopIteration

    def suspend(self) -> None:
        """End the threads and processes. Asking for another batch starts them again."""
        with self._lock:
            if self._batches is not None:
                self._batches.close()
            self._batches = None

    def close(self) -> None:
        self._ledger.open = False
        self.suspend()

    __del__ = close
