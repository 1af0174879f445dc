"""`replay`: feeds a journal to plugins."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._loading.registry import HOOK_ARGUMENTS, register
from .._loading.selection import activate
from .._runtime.counters import Counters
from .._runtime.dispatch import Dispatcher, PluginStats
from .._runtime.run import Run
from .._values.logging import get_logger
from .format import RUN_FIELDS, Record
from .reader import JournalReader
from .scan import NO_LIMIT

log = get_logger("trainhooks")


def replay(path: str | os.PathLike[str], plugins: Iterable[object]) -> dict[str, PluginStats]:
    """Deliver a journal's events to `plugins` (instances and names), and return their calls and failures.

    Errors are contained as in a live run. A journal without an end replays as `interrupted`. At a
    damaged line the plugins hear that same end, and `JournalError` is raised.
    """
    return feed(path, activate(plugins, {}, environment=False))


def feed(
    path: str | os.PathLike[str],
    plugins: Mapping[str, object],
    advance: Callable[[int], None] | None = None,
    *,
    until: int = NO_LIMIT,
    identity: Mapping[str, Any] = {},
) -> dict[str, PluginStats]:
    """`replay`, for active plugins. `advance` is told now and then how many bytes have been read.

    The run is interrupted after iteration `until`, and `identity` replaces fields of its first line.
    """
    dispatcher = Dispatcher(register(plugins))
    with JournalReader(path) as reader:
        start = reader.read()
        if start is None:
            log.warning("nothing to replay: the journal holds no whole event", path=reader.path)
            return dispatcher.stats()
        playback = Playback({**start, **identity})
        end = playback.missing_end()
        try:
            dispatcher.start(playback.run)
            for record in reader:
                if record["iteration"] > until:
                    break
                hook, arguments = playback.enter(record)
                if hook is None:
                    continue
                if hook == "on_run_end":
                    end = arguments
                    continue
                dispatcher.channels[hook].send(*arguments)
                dispatcher.failures.raise_fatal()
                if advance and not reader.line % 1024:
                    advance(reader.offset)
            if advance:
                advance(reader.offset)
        finally:
            dispatcher.end(*end)
            dispatcher.log_summary()
    dispatcher.failures.raise_fatal()
    return dispatcher.stats()


class Playback:
    """Turns records into hook calls, and keeps `run` as it stood at each."""

    def __init__(self, start: Record) -> None:
        self._counters = Counters()
        self.run = Run(**{name: start[name] for name in RUN_FIELDS}, counters=self._counters)
        self.enter(start)

    def enter(self, record: Record) -> tuple[str | None, tuple[Any, ...]]:
        """The hook that a record stands for, if it can be called, and all of its arguments."""
        run, counters = self.run, self._counters
        counters.iteration, counters.epoch = record["iteration"], record["epoch"]
        counters.time, run.stop_reason = record["time"], record["stop_reason"]
        counters.step = record["step"]
        if record["total_iterations"] is not None:
            run.total_iterations = record["total_iterations"]
        if record["event"] == "artifact" and not os.path.isfile(record["path"]):
            log.warning("artifact left out: its file is gone", artifact=record["name"], path=record["path"])
            return None, ()
        if error := record.get("error"):
            record = {**record, "error": _recorded_error(error["type"], error["text"])}
        hook = "on_" + record["event"]
        return hook, (run, *[record[name] for name in HOOK_ARGUMENTS[hook][1:]])

    def missing_end(self) -> tuple[Any, ...]:
        return self.run, "interrupted", None


class _RecordedError(Exception):
    """Stands in for the error that ended a run. The original's class is named, never imported."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _recorded_error, (type(self).__name__, str(self))


def _recorded_error(name: str, text: str) -> Exception:
    return _error_class(name if name.isidentifier() else "Exception")(text)


@functools.lru_cache(maxsize=64)
def _error_class(name: str) -> type[Exception]:
    return type(name, (_RecordedError,), {})
