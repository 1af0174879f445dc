"""`JournalWriter`: the plugin that writes a run's events to a file, under the journal and the relay."""

from __future__ import annotations

import dataclasses
import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._runtime.run import Run
from .._values.errors import ConfigError
from .._values.metrics import ReadOnly
from .._values.secrets import redact
from ..specs import EVENTS, ArtifactKind, Scope, Status, hookimpl
from ..support import checked
from .file import JournalFile
from .format import FORMAT_VERSION, RUN_FIELDS, dumps, encode
from .liveness import this_process

_MAX_TEMPLATES = 256
_CHECK_SECONDS = 5.0
_ITERATION_END = b'{"event":"iteration_end","time":%.6f,"iteration":%d,"epoch":%d,"step":%d}\n'
_CLOSED = {"_file": None, "_journal": None, "artifact_directory": None}
_MID_RUN = [e for e in EVENTS.values() if not e.live and e.name not in ("run_start", "run_end")]

# For each run, the files that its further writers may link to.
_shared: weakref.WeakKeyDictionary[Run, list[JournalFile]] = weakref.WeakKeyDictionary()


class JournalWriter:
    """Writes each run to a new `.jsonl` file in `directory`. `path` is the latest one.

    Every event is with the operating system when its hook returns, and so survives the process.
    A run's writers on one file system share a file, which the first of them writes for all.
    """

    @checked
    def __init__(self, directory: os.PathLike[str] | str) -> None:
        self.path: Path | None = None
        self.artifact_directory: Path | None = None
        self._directory = os.path.expanduser(directory)
        self._journal: JournalFile | None = None
        self._file: JournalFile | None = None  # the same, if this is the writer that writes it
        self._templates: dict[tuple[str, ...], bytes] = {}
        self._shares = False
        self._audience = type(self).__name__  # who the lines of a subclass's own calls are for
        self._total: int | None = None
        self._check_at = 0.0

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        # A subclass that hears events in its own way may write other lines.
        self._shares = all(
            getattr(getattr(self, event.hook), "__func__", None) is getattr(JournalWriter, event.hook)
            for event in _MID_RUN
        )
        shared = _shared.setdefault(run, []) if self._shares else []
        self._journal = next((f for f in shared if not f.closed and f.link(self._directory)), None)
        try:
            if self._journal is None:
                self._file = JournalFile(self._directory, run)
                self._journal = self._file
                self._total = None
                self._check_at = run.time + _CHECK_SECONDS
                described = {name: getattr(run, name) for name in RUN_FIELDS}
                process = this_process() if run.live else None
                self._write("run_start", run, {"version": FORMAT_VERSION, **described, "process": process})
                shared.append(self._journal)
        except OSError as error:
            self._close()
            raise ConfigError(
                f"no journal can be written in {self._directory} ({error.strerror}): "
                f"make room, or choose another directory"
            ) from None
        self.path = self._journal.paths[-1]
        self.artifact_directory = self.path.with_name(self._journal.artifact_folder)

    @hookimpl
    def on_params(self, run: Run, params: Mapping[str, Any]) -> None:
        self._note("params", run, params, params=params)

    @hookimpl
    def on_metrics(
        self, run: Run, metrics: Mapping[str, float], stage: str, scope: Scope, iteration: int, epoch: int
    ) -> None:
        if type(metrics) is ReadOnly or not self._shares:
            if self._file is None:
                return
            values = metrics.values()
            if run.stop_reason is None and math.isfinite(sum(values)):
                # The hot path: names repeat from batch to batch, so only the numbers are formatted.
                template = self._templates.get(key := (stage, scope, *metrics)) or self._template(key)
                self._file.append(template % (run.time, iteration, epoch, run.step, *values), expendable=True)
                return
        self._note("metrics", run, metrics, iteration=iteration, stage=stage, scope=scope, metrics=metrics)

    @hookimpl
    def on_iteration_end(self, run: Run, iteration: int, epoch: int) -> None:
        if self._file is None:
            return
        now = run.time
        if run.stop_reason is None and run.total_iterations == self._total:
            self._file.append(_ITERATION_END % (now, iteration, epoch, run.step), expendable=True)
        else:
            self._write("iteration_end", run, iteration=iteration)
        if now > self._check_at:
            self._check_at = now + _CHECK_SECONDS
            self._file.restore_if_gone()

    @hookimpl
    def on_checkpoint(self, run: Run, path: str, iteration: int, epoch: int) -> None:
        if self._file:
            self._write("checkpoint", run, iteration=iteration, epoch=epoch, path=path)
            self._file.restore_if_gone()
            self._file.sync()

    @hookimpl
    def on_artifact(
        self, run: Run, name: str, kind: ArtifactKind, path: str, stage: str, iteration: int, epoch: int
    ) -> None:
        if self._file:
            stored = self._file.add_artifact(Path(path))
            self._write("artifact", run, iteration=iteration, name=name, kind=kind, path=stored, stage=stage)

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        if (file := self._journal) is None:
            return
        try:
            if not file.closed:  # whoever hears the end first writes it, since a relay will wait for it
                self._file = file
                self._end(file, run, status, error)
        finally:
            self._close()
        if file.lost:
            raise OSError(f"{self.path} lacks {file.lost:,} events that came while its disk was full")

    def _end(self, file: JournalFile, run: Run, status: Status, error: BaseException | None) -> None:
        stats = {name: dataclasses.asdict(stats) for name, stats in run.stats().items()}
        extra = {"plugins": stats, "lost": file.lost} | ({"requeue": True} if run.requeue else {})
        try:
            self._write("run_end", run, extra, status=status, error=error)
        except OSError:
            file.give_up_backlog()
        file.restore_if_gone()
        file.sync()

    def _note(self, event: str, run: Run, values: Mapping[str, Any], /, **arguments: Any) -> None:
        """What every plugin hears is `ReadOnly`. Anything else is a subclass's call, for its own helper."""
        if type(values) is ReadOnly or not self._shares:
            self._write(event, run, **arguments)
        elif self._journal and not self._journal.closed:
            fields = {**encode(event, arguments), "for": self._audience}
            self._journal.append(_line(event, run, fields), expendable=False)

    def _write(self, event: str, run: Run, extra: Mapping[str, Any] = {}, **arguments: Any) -> None:
        if self._file is not None:
            fields = {**encode(event, arguments), **extra}
            if run.total_iterations != self._total:
                fields["total_iterations"] = self._total = run.total_iterations
            self._file.append(_line(event, run, fields), expendable=event in ("metrics", "iteration_end"))

    def _template(self, key: tuple[str, ...]) -> bytes:
        stage, scope, *names = (dumps(text).replace("%", "%%") for text in key)
        if len(self._templates) >= _MAX_TEMPLATES:
            self._templates.clear()
        self._templates[key] = template = (
            f'{{"event":"metrics","time":%.6f,"iteration":%d,"epoch":%d,"step":%d,"stage":{stage},'
            f'"scope":{scope},"metrics":{{{",".join(f"{name}:%r" for name in names)}}}}}\n'
        ).encode()
        return template

    def _close(self) -> None:
        file = self._file
        vars(self).update(_CLOSED)
        if file:
            file.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **_CLOSED, "_templates": {}}


def _line(event: str, run: Run, fields: Mapping[str, Any]) -> bytes:
    common = {"time": round(run.time, 6), "iteration": run.iteration, "epoch": run.epoch, "step": run.step}
    stop = {} if run.stop_reason is None else {"stop_reason": redact(run.stop_reason)}
    return dumps({"event": event, **common, **fields, **stop}).encode() + b"\n"


for _event in _MID_RUN:
    if not hasattr(JournalWriter, _event.hook):  # these need nothing but a line
        setattr(JournalWriter, _event.hook, _event.method(JournalWriter._write))
