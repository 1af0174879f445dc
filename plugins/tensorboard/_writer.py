"""Writes a run's event file. Runs in the helper."""

from __future__ import annotations

import functools
import io
import json
import os
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainhooks import Charts, Run, get_logger, hookimpl
from trainhooks.specs import Scope, Status

from ._records import as_record
from ._summaries import summary_of, text_summary, utf8

log = get_logger(__name__)


class Writer(Charts):
    """TensorBoard's own `EventFileWriter` writes on a thread, which hides a failure."""

    rewrites = True

    def __init__(self, *, log_dir: str, job: str, name: str = "", **charts: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        super().__init__(**charts)
        self._directory, self._job = Path(log_dir, _one_folder(name), job), job
        self._event = Event
        self._unwritten = bytearray()
        # Filling in an event is quicker than making one.
        self._blank_event = functools.lru_cache(16)(self._event_for)
        self._params: dict[str, Any] = {}
        self._artifacts = self.outbox(lambda items: self._write_artifact(*items[0]), 1)

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        line, step = self.line(self._job), self.moment(run).step
        # TensorBoard drops a chart's later points when an earlier one arrives.
        if line.stages_ahead and (run.kind == "validate" or "test" in line.stages_ahead):
            self._directory /= f"{run.kind}-at-{step}"
        self._directory.mkdir(parents=True, exist_ok=True)
        self._set_aside(line.replaces)
        # TensorBoard reads a folder's files in the order of their names, and a delivery may come late.
        name = f"events.out.tfevents.{run.time:.6f}.{time.time_ns()}.{run.id[:8]}"
        self._file = io.FileIO(self._directory / name, "x+")
        self._add(self._event(wall_time=run.time, file_version="brain.Event:2"))
        if run.kind == "fit" and line.is_new:
            # This hides the points from that step on, also where the job's journals are gone.
            first = 0 if line.replaces else step + 1
            self._add(self._event(wall_time=run.time, step=first, session_log={"status": "START"}))

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            is_plain = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53)
            text = value if isinstance(value, str) else json.dumps(value)
            self._params[utf8(name)] = value if is_plain else utf8(text)

    def add_metrics(self, metrics: Mapping[str, float], at: Charts.Moment, scope: Scope) -> None:
        # The dashboard shows a run's first set of params only, so wait for those logged just after the start.
        self._add_params(at)
        event, slots = self._blank_event(tuple(metrics))
        event.wall_time, event.step = at.time, at.step
        for slot, value in zip(slots, metrics.values(), strict=True):
            slot.simple_value = value
        self._add(event)

    def add_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> None:
        self._artifacts.add(name, (utf8(name), kind, Path(path), at))

    def flush(self) -> bool:
        is_complete = super().flush()
        self._write_out()
        return is_complete and not self._params

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        self._add_params(self.moment(run))
        super().on_run_end(run, status, error)
        os.fsync(self._file.fileno())
        self._file.close()

    def _event_for(self, names: tuple[str, ...]) -> tuple[Any, list[Any]]:
        event = self._event()
        return event, [event.summary.value.add(tag=utf8(name)) for name in names]

    def _set_aside(self, runs: tuple[str, ...]) -> None:
        """TensorBoard reads only files with `tfevents` in their names. The last ones set aside are kept."""
        files = [file for run in runs for file in self._directory.rglob(f"events.out.tfevents.*.{run[:8]}")]
        for older in list(self._directory.rglob("events.out.superseded.*")) if files else ():
            older.unlink()
        for file in files:
            file.rename(file.with_name(file.name.replace("tfevents", "superseded")))

    def _write_artifact(self, name: str, kind: str, path: Path, at: Charts.Moment) -> str | None:
        self._write_out()  # so that memory holds one artifact at a time
        if not path.is_file():
            return "its file is gone"
        if (summary := summary_of(name, kind, path)) is None:
            copy = Path("files", _one_folder(name), at.label, path.name)
            (self._directory / copy).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, self._directory / copy)
            summary = text_summary(name, copy.as_posix())
        self._add(self._event(wall_time=at.time, step=at.step, summary=summary))
        return None

    def _add_params(self, at: Charts.Moment) -> None:
        if self._params:
            from tensorboard.plugins.hparams.summary_v2 import hparams_pb

            summary = hparams_pb(self._params, trial_id=self._job, start_time_secs=at.time)
            self._add(self._event(wall_time=at.time, step=at.step, summary=summary))
            self._params = {}

    def _add(self, event: Any) -> None:
        self._unwritten += as_record(event.SerializeToString())

    def _write_again(self) -> None:
        """A deleted file can still be read while it is open."""
        self._directory.mkdir(parents=True, exist_ok=True)
        fresh = self._directory / "restoring"
        with open(self._file.fileno(), "rb", closefd=False) as old, open(fresh, "wb") as new:
            old.seek(0)
            shutil.copyfileobj(old, new)
        path = fresh.replace(self._file.name)
        self._file.close()
        self._file = io.FileIO(path, "a+")
        log.warning(
            "the event file was deleted in mid-run, and is written again. Replay earlier runs' journals",
            path=str(path),
        )

    def _write_out(self) -> None:
        if not os.path.exists(self._file.name):
            self._write_again()
        while self._unwritten:
            del self._unwritten[: self._file.write(self._unwritten)]


def _one_folder(name: str) -> str:
    return re.sub(r"[^\w\-. ]|^\.", "_", name)[:60]
