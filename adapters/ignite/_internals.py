"""What the Ignite adapter needs and Ignite has no public way to tell. Tests pin each of these."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from ignite.handlers import Checkpoint, ModelCheckpoint

from .._patches import Patches

PRIVATE_PARTS = (
    "_process_function",
    "_event_handlers",
    "_handle_exception",
    "_dataloader_iter",
    "_setup_dataloader_iter",
    "_init_iter",
    "_is_done",
)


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
        self._is_closed = False
        self._watch()

    def _watch(self) -> None:
        self._original = self._engine.state.metrics
        self._names_at_start = set(self._original)
        self._recording = self._engine.state.metrics = _RecordingMetrics(self._original)

    def take(self) -> dict[str, Any]:
        recording = self._recording
        if (
            self._engine.state.metrics is not recording and not self._is_closed
        ):  # the user assigned a new dict
            self._watch()
            return dict(self._original)
        if not recording.written:
            return {}
        fresh, recording.written = recording.written, {}
        return _without_doubles(fresh)  # a comprehension here would slow every call, the empty ones too

    def close(self) -> None:
        state = self._engine.state
        self._is_closed = True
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


def _owner_of(entry: tuple[Any, ...]) -> Any:
    """An event's handler or, for a method, its object."""
    handler = inspect.unwrap(entry[0])
    return getattr(handler, "__self__", handler)


def handlers_of(engine: Any) -> list[Any]:
    return [_owner_of(entry) for entries in engine._event_handlers.values() for entry in entries]


def _checkpoints_in(handler: Any) -> list[Any]:
    if type(handler).__name__ == "CheckpointSaver":  # MONAI's
        return [one for one in vars(handler).values() if isinstance(one, Checkpoint)]
    if isinstance(handler, ModelCheckpoint):  # it is told what to save only when it is called
        return []
    return [handler] if isinstance(handler, Checkpoint) else []


def checkpoints_of(engine: Any, settings: Mapping[str, Any] = {}) -> list[Any]:
    """Each `Checkpoint` among an engine's handlers, or in the settings of `attach`."""
    handlers = [*handlers_of(engine), settings.get("checkpoint")]
    return list({id(one): one for handler in handlers for one in _checkpoints_in(handler)}.values())


def move_to_end(engine: Any, event: Any, is_moved: Callable[[Any], bool], patches: Patches) -> None:
    """Have some checkpoints saved after the event's other handlers, which a resume could not repeat."""
    handlers = engine._event_handlers[event]
    order = {id(entry): place for place, entry in enumerate(handlers)}
    handlers.sort(key=lambda entry: any(map(is_moved, _checkpoints_in(_owner_of(entry)))))
    patches.callback(
        lambda: engine._event_handlers[event].sort(key=lambda entry: order.get(id(entry), len(order)))
    )


class _Mark(functools.partial[None]):
    pass


def mark_handlers(engine: Any, event: Any, mark: Callable[[int], None], patches: Patches) -> None:
    """Call `mark` before each of an event's handlers, with its number from 1."""
    handlers = engine._event_handlers
    numbered = enumerate(handlers[event], 1)
    marked: list[Any] = [((_Mark(mark, number), (), {}), entry) for number, entry in numbered]
    handlers[event] = [entry for pair in marked for entry in pair]
    patches.callback(
        lambda: handlers.update({event: [one for one in handlers[event] if type(one[0]) is not _Mark]})
    )


def handlers_after(engine: Any, event: Any, count: int) -> Iterator[Callable[[], None]]:
    """For each of an event's marked handlers after the first `count`, a function that fires it alone."""

    def fire(entries: list[Any]) -> None:
        with Patches() as patches:
            patches.callback(engine._event_handlers.update, {event: engine._event_handlers[event]})
            engine._event_handlers[event] = entries
            engine.fire_event(event)

    marked = engine._event_handlers[event]
    return (functools.partial(fire, marked[start : start + 2]) for start in range(2 * count, len(marked), 2))


def move_to_front(engine: Any, event: Any) -> None:
    """Make an event's last handler its first."""
    handlers = engine._event_handlers[event]
    handlers.insert(0, handlers.pop())


def move_before_checkpoints(engine: Any, event: Any) -> None:
    """Move an event's last handler ahead of the checkpoint savers that directly precede it."""
    handlers = engine._event_handlers[event]
    place = len(handlers) - 1
    while place and _saves_checkpoints(_owner_of(handlers[place - 1])):
        place -= 1
    handlers.insert(place, handlers.pop())


def _saves_checkpoints(handler: Any) -> bool:
    return isinstance(handler, Checkpoint) or bool(_checkpoints_in(handler))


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
