"""One evaluation, from `on_eval_start` to `on_eval_end`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from .queue import EventQueue

T = TypeVar("T")


class Evaluation:
    """Made by `loop.evaluation(stage)`, for a `with` statement around its batches and its metrics."""

    def __init__(self, stage: str, stages: list[str], queue: EventQueue, prepare: Callable[[], None]) -> None:
        self._stage = stage
        self._stages = stages
        self._queue = queue
        self._prepare = prepare
        self._depth = 0
        self._batches = 0
        self._is_announced = False

    def __enter__(self) -> Self:
        self._prepare()
        self._depth = len(self._stages)
        self._batches = 0
        # One that a plugin runs inside a hook, or that runs on another thread, goes unannounced.
        self._is_announced = self._queue.idle
        if self._is_announced:
            self._stages.append(self._stage)
            self._queue.deliver("on_eval_start", self._stage)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._is_announced and self._queue.idle:
            end_evaluations(self._stages, self._queue, self._depth)
            if error is None:  # a plugin's error must not hide the user's
                self._queue.flush()

    def batches(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield the batches, and report each one when the loop's body has finished with it."""
        for batch in batches:
            yield batch
            self.report_batch(batch)

    def report_batch(self, batch: Any, output: Any = None) -> None:
        """Deliver `on_batch` for a batch that is done. Use it in place of `batches` to pass an output."""
        self._batches += 1
        if self._is_announced and self._queue.idle:
            self._queue.deliver("on_batch", batch, output, self._stage, self._batches)


def end_evaluations(stages: list[str], queue: EventQueue, depth: int = 0) -> None:
    """End those that are open, from the innermost, until `depth` are left."""
    while len(stages) > depth:
        try:
            queue.send("on_eval_end", stages[-1])
        finally:
            stages.pop()
