"""Turns records back into hook calls. Replay and the relay use the runtime through this module alone."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

from .._loading.registry import HOOK_ARGUMENTS, register
from .._runtime.dispatch import Dispatcher, PluginStats
from .._runtime.run import Run
from .._runtime.state import RunState
from .._values.logging import get_logger
from .format import RUN_FIELDS, Record

log = get_logger("trainhooks")


class Playback:
    """Plays one run's records to plugins, and keeps `run` as it stood at each.

    With `strict`, every plugin's error is raised. Otherwise errors are contained as in a live run.
    """

    def __init__(self, start: Record, plugins: Mapping[str, object], *, strict: bool = False) -> None:
        self._dispatcher = Dispatcher(register(plugins), strict=strict)
        self._is_strict = strict
        self._state = RunState(**{name: start[name] for name in RUN_FIELDS})
        self.run = Run(self._state)
        self.move_to(start)

    def move_to(self, record: Record) -> None:
        """Let `run` stand where it stood at this record."""
        for name in ("iteration", "epoch", "step", "time", "stop_reason"):
            setattr(self._state, name, record[name])
        if record["total_iterations"] is not None:
            self.run.total_iterations = record["total_iterations"]

    def start(self) -> None:
        self._dispatcher.start(self.run)

    def play(self, record: Record) -> None:
        """Call the record's hook. The end is left to `end`, which every run gets."""
        self.move_to(record)
        hook = "on_" + record["event"]
        if hook == "on_artifact" and not os.path.isfile(record["path"]):
            log.warning("artifact left out: its file is gone", artifact=record["name"], path=record["path"])
        elif hook != "on_run_end":
            arguments = [record[name] for name in HOOK_ARGUMENTS[hook][1:]]
            self._dispatcher.channels[hook].send(self.run, *arguments)
            self._dispatcher.failures.raise_fatal()

    def end(self, last: Record) -> dict[str, PluginStats]:
        """End the run as its last record says. If that is no end, the run was interrupted."""
        self._state.requeue = last.get("requeue", False)
        error = last.get("error")
        stand_in = error and _recorded_error(error["type"], error["text"])
        self._dispatcher.end(self.run, last.get("status", "interrupted"), stand_in)
        if not self._is_strict:
            self._dispatcher.log_summary()
        self._dispatcher.failures.raise_fatal()
        return self._dispatcher.stats()


class _RecordedError(Exception):
    """Stands in for the error that ended a run. The original's class is named, never imported."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _recorded_error, (type(self).__name__, str(self))


def _recorded_error(name: str, text: str) -> Exception:
    return _error_class(name if name.isidentifier() else "Exception")(text)


@functools.lru_cache(maxsize=64)
def _error_class(name: str) -> type[Exception]:
    return type(name, (_RecordedError,), {})
