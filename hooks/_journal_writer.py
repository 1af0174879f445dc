"""`JournalWriter`: the plugin that writes a run's events to a file, under the journal and the relay."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import time
from collections.abc import Mapping
from io import FileIO
from pathlib import Path
from typing import Any

from ._errors import ConfigError, describe
from ._journal_format import FORMAT_VERSION, MAX_LINE_BYTES, dumps, encode_float, encode_param
from ._run import Run
from ._secrets import redact
from .specs import Scope, Status, hookimpl

# How much waits in memory while the disk refuses it. Beyond that, iterations and metrics are lost.
MAX_BACKLOG_BYTES = 16 << 20
_MAX_ERROR_CHARS = 10_000
_MAX_TEMPLATES = 256
_ITERATION_END = b'{"event":"iteration_end","time":%.6f,"iteration":%d,"epoch":%d}\n'


class JournalWriter:
    """Writes each run to a new `.jsonl` file in `directory`. `path` is the latest one.

    Every event is with the operating system when its hook returns, and so survives the process.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        if not isinstance(directory, str | os.PathLike):
            raise ConfigError(f"the journal's directory must be a path, not {type(directory).__name__}")
        self.path: Path | None = None
        self._directory = os.path.expanduser(directory)
        self._file: _File | None = None
        self._templates: dict[tuple[str, ...], bytes] = {}

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        try:
            self._file = _File(self._directory, run)
            self.path = self._file.path
            self._write(
                "run_start",
                run,
                version=FORMAT_VERSION,
                id=run.id,
                kind=run.kind,
                framework=run.framework,
                rank=run.rank,
                world_size=run.world_size,
                resumed=run.resumed,
            )
        except OSError as error:
            self._close()
            raise ConfigError(
                f"no journal can be written in {self._directory} ({error.strerror}): "
                f"make room, or choose another directory"
            ) from None

    @hookimpl
    def on_params(self, run: Run, params: Mapping[str, Any]) -> None:
        self._write("params", run, params=encode_param(params))

    @hookimpl
    def on_epoch_start(self, run: Run, epoch: int) -> None:
        self._write("epoch_start", run, epoch=epoch)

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
            encoded = {name: encode_float(value) for name, value in metrics.items()}
            self._write("metrics", run, iteration=iteration, stage=stage, scope=scope, metrics=encoded)

    @hookimpl
    def on_iteration_end(self, run: Run, iteration: int, epoch: int) -> None:
        if self._file is not None and run.stop_reason is None:
            self._file.append(_ITERATION_END % (run.time, iteration, epoch), expendable=True)
        else:
            self._write("iteration_end", run, iteration=iteration)

    @hookimpl
    def on_epoch_end(self, run: Run, epoch: int, iteration: int) -> None:
        self._write("epoch_end", run, epoch=epoch, iteration=iteration)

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
            self._write("run_end", run, status=status, error=_encode(error), plugins=stats, lost=file.lost)
            file.sync()
        finally:
            self._close()
        if file.lost:
            raise OSError(f"{file.path} lacks {file.lost:,} events that came while its disk was full")

    def _write(self, event: str, run: Run, **fields: Any) -> None:
        if self._file is not None:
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


def _encode(error: BaseException | None) -> dict[str, str] | None:
    if error is None:
        return None
    name = type(error).__name__
    return {"type": name, "text": redact(describe(error)[len(name) + 2 :])[:_MAX_ERROR_CHARS]}


class _File:
    """An unbuffered file of lines. What the disk refuses is kept and tried again, so no line is left torn."""

    def __init__(self, directory: str, run: Run) -> None:
        self.lines = self.lost = 0
        self._backlog = bytearray()
        os.makedirs(directory, exist_ok=True)
        seconds, milliseconds = divmod(int(run.time * 1000), 1000)
        moment = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}{milliseconds:03}"
        for copy in itertools.count(1):
            name = f"{moment}-{run.kind}-{run.id[:8]}{f'-{copy}' if copy > 1 else ''}.jsonl"
            self.path = Path(os.path.abspath(directory), name)
            with contextlib.suppress(FileExistsError):
                self._io = FileIO(self.path, "x")
                break

    def append(self, data: bytes, *, expendable: bool) -> None:
        if len(data) > MAX_LINE_BYTES:
            raise ValueError("this event is left out of the journal: it is larger than the limit of 16 MiB")
        if self._backlog:
            if expendable and len(self._backlog) > MAX_BACKLOG_BYTES:
                self.lost += 1
                self._write_backlog()
                return
        else:
            try:
                written = self._io.write(data)
            except OSError:
                written = 0
            if written == len(data):
                self.lines += 1
                return
            data = data[written:]
        self.lines += 1
        self._backlog += data
        self._write_backlog()

    def _write_backlog(self) -> None:
        try:
            while self._backlog:
                del self._backlog[: self._io.write(self._backlog)]
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: {self.path} lacks its latest events. Make room before the run ends",
            ) from None

    def sync(self) -> None:
        os.fsync(self._io.fileno())
        # A new file's name is part of its directory. Not every system can sync one.
        with contextlib.suppress(OSError):
            directory = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)

    def close(self) -> None:
        self._io.close()
