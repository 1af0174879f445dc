"""What the Ignite adapter needs and Ignite has no public way to tell. Tests pin each of these."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from ignite.handlers import Checkpoint

PRIVATE_PARTS = ("_process_function", "_event_handlers", "_handle_exception", "_dataloader_iter")


class _RecordingMetrics(dict[str, Any]):
    """Stands in for `state.metrics` during a run. Ignite never clears it, so only a write shows freshness."""

    __slots__ = ("written",)  # read at every iteration

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.written: dict[str, Any] = {}

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self.written[name] = value

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __ior__(self, other: Any) -> _RecordingMetrics:  # type: ignore[misc,override]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The one mapping class that `torch.load(weights_only=True)` will call.
        return OrderedDict, (), None, None, iter(self.items())


class FreshMetrics:
    """The values written to an engine's `state.metrics` since they were last taken."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._watch()

    def _watch(self) -> None:
        self._original = self._engine.state.metrics
        self._names_at_start = set(self._original)
        self._recording = self._engine.state.metrics = _RecordingMetrics(self._original)

    def take(self) -> dict[str, Any]:
        recording = self._recording
        if self._engine.state.metrics is not recording:  # the user assigned a new dict
            self._watch()
            return dict(self._original)
        if not recording.written:
            return {}
        fresh, recording.written = recording.written, {}
        return _without_doubles(fresh)  # a comprehension here would slow every call, the empty ones too

    def close(self) -> None:
        state = self._engine.state
        if state.metrics is self._recording:
            for removed in self._names_at_start - self._recording.keys():
                self._original.pop(removed, None)
            self._original.update(self._recording)
            state.metrics = self._original


def _without_doubles(metrics: dict[str, Any]) -> dict[str, Any]:
    """A metric that gives a mapping is stored twice: whole, and key by key."""
    return {
        name: value
        for name, value in metrics.items()
        if not (isinstance(value, Mapping) and value.keys() <= metrics.keys())
    }


@contextlib.contextmanager
def watch_steps(engine: Any, watcher: Any) -> Iterator[None]:
    """Set `watcher.stepped` whenever a step has returned, which is before any handler can hear of it."""
    step: Callable[[Any, Any], Any] = engine._process_function

    def watched_step(engine: Any, batch: Any) -> Any:
        output = step(engine, batch)
        watcher.stepped = True
        return output

    engine._process_function = watched_step
    try:
        yield
    finally:
        engine._process_function = step


def step_of(engine: Any) -> Any:
    return engine._process_function


def handlers_of(engine: Any) -> list[Any]:
    """The handlers of all events; for a method, its object."""
    handlers = [inspect.unwrap(entry[0]) for entries in engine._event_handlers.values() for entry in entries]
    return [getattr(handler, "__self__", handler) for handler in handlers]


def move_to_front(engine: Any, event: Any) -> None:
    """Make an event's last handler its first."""
    handlers = engine._event_handlers[event]
    handlers.insert(0, handlers.pop())


def move_before_checkpoints(engine: Any, event: Any) -> None:
    """Move an event's last handler ahead of the checkpoint savers that directly precede it."""
    handlers = engine._event_handlers[event]
    place = len(handlers) - 1
    while place and _saves_checkpoints(inspect.unwrap(handlers[place - 1][0])):
        place -= 1
    handlers.insert(place, handlers.pop())


def _saves_checkpoints(handler: Any) -> bool:
    owner = getattr(handler, "__self__", handler)
    return isinstance(owner, Checkpoint) or type(owner).__name__ == "CheckpointSaver"  # MONAI's


def epoch_survives_error(engine: Any) -> bool:
    """In `_handle_exception`: whether the run goes on if the error is swallowed."""
    return engine._dataloader_iter is not None and not engine.should_terminate


def path_being_saved() -> str | None:
    """Inside a SAVED_CHECKPOINT handler, the file just written, if it went to a disk.

    The event carries no path, and `last_checkpoint` is the best file, not the newest.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not Checkpoint.__call__.__code__:
        frame = frame.f_back
    if frame is None:
        return None
    saver = frame.f_locals["self"].save_handler
    if not hasattr(saver, "dirname"):
        return None
    fixed_name = getattr(saver, "filename", None)  # MONAI's saver may have one
    return os.path.join(str(saver.dirname), str(fixed_name or frame.f_locals["filename"]))
