"""Reading ahead on threads, within a memory bound, leaving nothing behind."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

THREAD_NAME = "trainhooks-read"

_running: weakref.WeakSet[Background[Any]] = weakref.WeakSet()


class Background(Generic[T]):
    """Runs a generator on a thread, which pauses while `limit` bytes or more are waiting."""

    def __init__(self, items: Generator[T, None, None], size: Callable[[T], int], limit: int) -> None:
        self._waiting: deque[tuple[T, int]] = deque()
        self._held = 0
        self._changed = threading.Condition()
        self._closed = self._done = False
        self._error: BaseException | None = None
        self._process = os.getpid()
        self._thread = threading.Thread(
            target=self._produce, args=(items, size, limit), name=THREAD_NAME, daemon=True
        )
        _running.add(self)
        self._thread.start()

    def _produce(self, items: Generator[T, None, None], size: Callable[[T], int], limit: int) -> None:
        try:
            try:
                for item in items:
                    cost = size(item) + 4096  # so that tiny items are bounded too
                    with self._changed:
                        self._waiting.append((item, cost))
                        del item
                        self._held += cost
                        self._changed.notify()
                        self._changed.wait_for(lambda: self._held < limit or self._closed)
                        if self._closed:
                            return
            finally:
                items.close()
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._done = True
                self._changed.notify()

    def __iter__(self) -> Background[T]:
        return self

    def __next__(self) -> T:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._done)
            if not self._waiting:
                raise self._error or StopIteration
            item, cost = self._waiting.popleft()
            self._held -= cost
            self._changed.notify()
            return item

    def cancel(self) -> None:
        if self._process == os.getpid():  # a forked worker has the object but not the thread
            with self._changed:
                self._closed = True
                self._changed.notify_all()

    def close(self) -> None:
        self.cancel()
        # The garbage collector may close an iterator from any thread, this one's own included.
        if self._process == os.getpid() and threading.current_thread() is not self._thread:
            self._thread.join()


def chain_ahead(
    generators: Iterable[Generator[T, None, None]], size: Callable[[T], int], *, threads: int, limit: int
) -> Generator[T, None, None]:
    """The items of each generator in turn, with up to `threads` generators running at once."""
    upcoming = iter(generators)
    active: deque[Background[T]] = deque()
    try:
        while True:
            for generator in islice(upcoming, threads - len(active)):
                active.append(Background(generator, size, limit))
            if not active:
                return
            yield from active[0]
            active.popleft().close()
    finally:
        _close(active)


def _close(readers: Sequence[Background[Any]]) -> None:
    for reader in readers:
        reader.cancel()
    for reader in readers:
        reader.close()


def map_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`map` on threads. It raises the first item's error, without waiting for work not yet begun."""
    if threads == 1 or len(items) == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(threads, THREAD_NAME) as pool:
        return list(pool.map(function, items))


@atexit.register
def _close_all() -> None:
    # A thread that is inside Arrow when the interpreter shuts down aborts the process.
    _close(list(_running))
