"""`JournalWriter`: the plugin that writes a run's events to a file, under the journal and the relay."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._runtime.run import Run
from .._values.errors import ConfigError
from .._values.secrets import redact
from ..specs import EVENTS, Scope, Status, hookimpl
from .file import JournalFile
from .format import FORMAT_VERSION, RUN_FIELDS, dumps, encode

_MAX_TEMPLATES = 256
_ITERATION_END = b'{"event":"iteration_end","time":%.6f,"iteration":%d,"epoch":%d}\n'


class JournalWriter:
    """Writes each run to a new `.jsonl` file in `directory`. `path` is the latest one.

    Every event is with the operating system when its hook returns, and so survives the process.
    """

    on_params: Callable[[Run, Mapping[str, Any]], None]

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise ConfigError(f"the journal's directory must be a path, not {type(directory).__name__}")
        self.path: Path | None = None
        self._directory = os.path.expanduser(directory)
        self._file: JournalFile | None = None
        self._templates: dict[tuple[str, ...], bytes] = {}

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        try:
            self._file = JournalFile(self._directory, run)
            self.path = self._file.path
            described = {name: getattr(run, name) for name in RUN_FIELDS}
            self._write("run_start", run, {"version": FORMAT_VERSION, **described})
        except OSError as error:
            self._close()
            raise ConfigError(
                f"no journal can be written in {self._directory} ({error.strerror}): "
                f"make room, or choose another directory"
            ) from None

    @hookimpl
    def on_metrics(
        self, run: Run, metrics: Mapping[str, float], stage: str, scope: Scope, iteration: int, epoch: int
    ) -> None:
        if self._file is None:
            return
        values = metrics.values()
        if run.stop_reason is None and math.isfinite(sum(values)):
            # The hot path: names repeat from batch to batch, so only the numbers are formatted.
            template = self._templates.get(key := (stage, scope, *metrics)) or self._template(key)
            self._file.append(template % (run.time, iteration, epoch, *values), expendable=True)
        else:
            self._write("metrics", run, iteration=iteration, stage=stage, scope=scope, metrics=metrics)

    @hookimpl
    def on_iteration_end(self, run: Run, iteration: int, epoch: int) -> None:
        if self._file is not None and run.stop_reason is None:
            self._file.append(_ITERATION_END % (run.time, iteration, epoch), expendable=True)
        else:
            self._write("iteration_end", run, iteration=iteration)

    @hookimpl
    def on_checkpoint(self, run: Run, path: str, iteration: int, epoch: int) -> None:
        self._write("checkpoint", run, iteration=iteration, epoch=epoch, path=path)
        if self._file:
            self._file.sync()

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        if (file := self._file) is None:
            return
        try:
            stats = {name: dataclasses.asdict(stats) for name, stats in run.stats().items()}
            self._write("run_end", run, {"plugins": stats, "lost": file.lost}, status=status, error=error)
            file.sync()
        finally:
            self._close()
        if file.lost:
            raise OSError(f"{file.path} lacks {file.lost:,} events that came while its disk was full")

    def _write(self, event: str, run: Run, extra: Mapping[str, Any] = {}, **arguments: Any) -> None:
        if self._file is not None:
            fields = {**encode(event, arguments), **extra}
            common = {"time": round(run.time, 6), "iteration": run.iteration, "epoch": run.epoch}
            if run.stop_reason is not None:
                fields["stop_reason"] = redact(run.stop_reason)
            line = dumps({"event": event, **common, **fields}).encode() + b"\n"
            self._file.append(line, expendable=event in ("metrics", "iteration_end"))

    def _template(self, key: tuple[str, ...]) -> bytes:
        stage, scope, *names = (dumps(text).replace("%", "%%") for text in key)
        if len(self._templates) >= _MAX_TEMPLATES:
            self._templates.clear()
        self._templates[key] = template = (
            f'{{"event":"metrics","time":%.6f,"iteration":%d,"epoch":%d,"stage":{stage},"scope":{scope},'
            f'"metrics":{{{",".join(f"{name}:%r" for name in names)}}}}}\n'
        ).encode()
        return template

    def _close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None, "_templates": {}}


for _event in EVENTS.values():
    if not (_event.live or _event.name == "artifact" or hasattr(JournalWriter, _event.hook)):
        setattr(JournalWriter, _event.hook, _event.method(JournalWriter._write))
