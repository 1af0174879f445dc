"""Reading ahead on a bounded number of threads, leaving none behind."""

import threading
from collections import deque
from collections.abc import Collection, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T")

THREAD_NAME = "trainhooks-read"
MOST_THREADS = 24  # for all streams of a process together

_free_threads = threading.Semaphore(MOST_THREADS)


class _Reader(Generic[T]):
    """Runs a generator on a thread. If no thread is free, the consumer runs it.

    Either way it stays on one thread, as a connection to a database needs.
    """

    def __init__(self, items: Generator[T, None, None], depth: int, *, threaded: bool = True) -> None:
        self._items = items
        has_thread = threaded and _free_threads.acquire(blocking=False)
        self._pool = ThreadPoolExecutor(1, THREAD_NAME) if has_thread else None
        self._coming: deque[Future[T | None]] = deque()
        self.ask(depth)

    def ask(self, count: int = 1) -> None:
        """Start on so many more items."""
        if self._pool:
            self._coming.extend(self._pool.submit(next, self._items, None) for _ in range(count))

    def take(self) -> T | None:
        return self._coming.popleft().result() if self._pool else next(self._items, None)

    @staticmethod
    def close(readers: "Collection[_Reader[T]]") -> None:
        for future in [future for reader in readers for future in reader._coming]:
            future.cancel()
        for reader in readers:
            if reader._pool is None:
                reader._items.close()
                continue
            # The garbage collector may call this on the reading thread itself, or as the interpreter ends.
            with suppress(RuntimeError):
                reader._pool.submit(reader._items.close)
                reader._pool.shutdown()
            _free_threads.release()


def chain_ahead(
    generators: Iterable[Generator[T, None, None]], *, threads: int = 1, depth: int = 1
) -> Generator[T, None, None]:
    """The items of each generator in turn, with up to `threads` generators running at once."""
    upcoming = iter(generators)
    active: deque[_Reader[T]] = deque()
    try:
        while True:
            active.extend(_Reader(items, depth) for items in islice(upcoming, threads - len(active)))
            if not active:
                return
            for item in iter(active[0].take, None):
                active[0].ask()
                yield item
                del item
            _Reader.close([active.popleft()])
    finally:
        _Reader.close(active)


def side_by_side(generators: Iterable[Generator[T, None, None]]) -> Generator[list[T | None], None, None]:
    """The next item of each generator, all made at once on demand. The caller runs the first."""
    readers = [_Reader(items, 0, threaded=at > 0) for at, items in enumerate(generators)]
    try:
        while True:
            for reader in readers:
                reader.ask()
            yield [reader.take() for reader in readers]
    finally:
        _Reader.close(readers)
