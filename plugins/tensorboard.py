"""`tensorboard`: metrics and params into TensorBoard's event files, from a helper process."""

from __future__ import annotations

import io
import json
import os
import time
from collections.abc import Mapping
from typing import Any

from trainhooks import ConfigError, Relay, Run, hookimpl, require_extra

__all__ = ["TensorBoard"]


class TensorBoard(Relay):
    """Writes one TensorBoard run for each job, in `log_dir/job`.

    Args:
        log_dir: The folder for `tensorboard --logdir`. The journals go in its folder `journals`.
        job: The TensorBoard run's name. By default a random one, which a checkpoint carries.
        deadline: How many seconds the end of a run waits for delivery.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "tensorboard",
        *,
        job: str | None = None,
        deadline: float = 30.0,
    ) -> None:
        require_extra("tensorboard", "tensorboard")
        if not isinstance(log_dir, str | os.PathLike) or "://" in os.fspath(log_dir):
            raise ConfigError("TensorBoard's 'log_dir' must be a path on this machine")
        self._log_dir = os.path.abspath(os.path.expanduser(log_dir))
        super().__init__(
            _Writer, directory=os.path.join(self._log_dir, "journals"), deadline=deadline, job=job
        )

    def options_for_helper(self) -> dict[str, Any]:
        return {"log_dir": self._log_dir, "job": self.job}


class _Writer:
    """Runs in the helper. TensorBoard's own `EventFileWriter` writes on a thread, which hides a failure."""

    def __init__(self, *, log_dir: str, job: str) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._directory, self._job = os.path.join(log_dir, job), job
        self._event = Event
        self._buffer = io.BytesIO()
        self._records = RecordWriter(self._buffer)
        self._params: dict[str, Any] = {}

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        os.makedirs(self._directory, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{run.id[:8]}"
        self._file = io.FileIO(os.path.join(self._directory, name), "x")
        self._add(self._event(wall_time=run.time, file_version="brain.Event:2"))

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            is_plain = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53)
            text = value if isinstance(value, str) else json.dumps(value)
            self._params[_utf8(name)] = value if is_plain else _utf8(text)

    @hookimpl
    def on_metrics(self, run: Run, metrics: Mapping[str, float], stage: str, iteration: int) -> None:
        # The dashboard shows a run's first set of params only, so wait for those logged just after the start.
        self._add_params(run)
        event = self._event(wall_time=run.time, step=iteration)
        for name, value in metrics.items():
            event.summary.value.add(tag=_utf8(f"{stage}/{name}"), simple_value=value)
        self._add(event)

    def flush(self) -> bool:
        while data := self._buffer.getvalue():
            rest = data[self._file.write(data) :]
            self._buffer.seek(0)
            self._buffer.truncate()
            self._buffer.write(rest)
        return not self._params

    @hookimpl
    def on_run_end(self, run: Run) -> None:
        self._add_params(run)
        self.flush()
        os.fsync(self._file.fileno())
        self._file.close()

    def _add_params(self, run: Run) -> None:
        if self._params:
            from tensorboard.plugins.hparams.summary_v2 import hparams_pb

            summary = hparams_pb(self._params, trial_id=self._job, start_time_secs=run.time)
            self._add(self._event(wall_time=run.time, step=run.iteration, summary=summary))
            self._params = {}

    def _add(self, event: Any) -> None:
        self._records.write(event.SerializeToString())


def _utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
