"""Writes a run's event file. Runs in the helper."""

from __future__ import annotations

import collections
import functools
import io
import os
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainhooks import Charts, Run, Sender, get_logger, hookimpl
from trainhooks.specs import Scope, Status
from trainhooks.support import describe

from ._records import as_record, data_in
from ._summaries import MAX_BYTES, summary_of, text_summary, utf8

# More than a helper writes between two records of its progress.
_MOST_REPEATS = 10_000

log = get_logger(__name__)


class Writer(Sender):
    """TensorBoard's own `EventFileWriter` writes on a thread, which hides a failure."""

    rewrites = True
    is_remote = False

    def __init__(self, *, log_dir: str, job: str, name: object = "", **options: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        super().__init__(**options)
        self._directory = Path(log_dir, _one_folder(str(name)), job)
        self._job = job
        self._event = Event
        self._unwritten = bytearray()
        self._written_before: set[int] = set()
        # Filling in an event is quicker than making one.
        self._blank_event = functools.lru_cache(16)(self._event_for)
        self._params: dict[str, Any] = {}

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        line = self.line(self._job)
        step = self.moment(run).step
        if line.is_behind:  # TensorBoard drops a chart's later points when an earlier one arrives
            self._directory /= f"{run.kind}-at-{step}"
        self._directory.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names, and a delivery may come late.
        self._path = self._directory / f"events.out.tfevents.{run.time:.6f}.{time.time_ns()}.{run.id[:8]}"
        self._file = io.FileIO(self._directory / f"unfinished.{run.id[:8]}", "w+")
        self._add(self._event(wall_time=run.time, file_version="brain.Event:2"))
        self._replaced = self._files_of(*line.replaces, run.id) if line.is_new else []
        if not line.is_new:
            hashes = (hash(data) for file in self._files_of(run.id) for data in data_in(file))
            self._written_before = set(collections.deque(hashes, _MOST_REPEATS))
        elif run.kind == "fit":
            # This hides the points from that step on, also where the job's journals are gone.
            first = 0 if line.replaces else step + 1
            self._add(self._event(wall_time=run.time, step=first, session_log={"status": "START"}))

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            is_plain = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53)
            self._params[utf8(name)] = value if is_plain else self.param_text(name, value, MAX_BYTES)

    def add_metrics(self, metrics: Mapping[str, float], at: Charts.Moment, scope: Scope) -> None:
        # The dashboard shows a run's first set of params only, so wait for those logged just after the start.
        self._add_params(at)
        event, slots = self._blank_event(tuple(metrics))
        event.wall_time = at.time
        event.step = at.step
        for slot, value in zip(slots, metrics.values(), strict=True):
            slot.simple_value = value
        self._add(event)

    def send_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> None:
        self._write_out()  # so that memory holds one artifact at a time
        name = utf8(name)
        summary = summary_of(name, kind, Path(path))
        if summary is None:
            copy = Path("files", _one_folder(name), at.label, os.path.basename(path))
            (self._directory / copy).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, self._directory / copy)
            summary = text_summary(name, copy.as_posix())
        self._add(self._event(wall_time=at.time, step=at.step, summary=summary))

    def refusal(self, error: Exception) -> str | None:
        return None if isinstance(error, OSError) else describe(error)

    def flush(self) -> bool:
        is_complete = super().flush()
        self._write_out()
        if not self.is_catching_up:
            self._publish()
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

    def _files_of(self, *runs: str) -> list[Path]:
        endings = {f".{run[:8]}" for run in runs}
        files = sorted(self._directory.rglob("events.out.tfevents.*"))
        return [file for file in files if file.suffix in endings and file.stat().st_size]

    def _publish(self) -> None:
        """TensorBoard reads only files with `tfevents` in their names. Ours gets that when whole."""
        if self._file.name != self._path:
            os.fsync(self._file.fileno())
            os.replace(self._file.name, self._path)
            self._file.name = self._path
        if self._replaced:
            self._set_aside(self._replaced)
            self._replaced = []

    def _set_aside(self, files: list[Path]) -> None:
        """The last ones set aside are kept. An open reader stops at a missing file, so empty ones stay."""
        for older in list(self._directory.rglob("events.out.superseded.*")):
            older.unlink()
        for file in filter(Path.exists, files):
            file.replace(file.with_name(file.name.replace("tfevents", "superseded")))
            file.touch()

    def _add_params(self, at: Charts.Moment) -> None:
        if self._params:
            from tensorboard.plugins.hparams.summary_v2 import hparams_pb

            summary = hparams_pb(self._params, trial_id=self._job, start_time_secs=at.time)
            self._add(self._event(wall_time=at.time, step=at.step, summary=summary))
            self._params = {}

    def _add(self, event: Any) -> None:
        data = event.SerializeToString()
        if not (self._written_before and hash(data) in self._written_before):
            self._unwritten += as_record(data)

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
