"""One readable log line for each epoch and run."""

from __future__ import annotations

import time
from collections.abc import Mapping

from trainhooks import Run, get_logger, hookimpl

__all__ = ["Log"]

log = get_logger(__name__)


class Log:
    """Logs the start, each epoch and the end at INFO, with the latest value of each metric in it."""

    def __init__(self) -> None:
        self._latest: dict[str, float] = {}
        self._of_epoch: dict[str, float] = {}
        self._run_began = self._epoch_began = 0.0

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._latest = {}
        self._run_began = time.monotonic()
        log.info("run started", kind=run.kind, framework=run.framework, resumed=run.resumed)

    @hookimpl
    def on_epoch_start(self) -> None:
        self._epoch_began, self._of_epoch = time.monotonic(), {}

    @hookimpl
    def on_metrics(self, metrics: Mapping[str, float], stage: str) -> None:
        for name, value in metrics.items():
            key = f"{stage}/{name}"
            self._latest[key] = self._of_epoch[key] = value

    @hookimpl
    def on_epoch_end(self, epoch: int, iteration: int) -> None:
        seconds = round(time.monotonic() - self._epoch_began, 2)
        log.info("epoch ended", epoch=epoch, iteration=iteration, seconds=seconds, metrics=self._of_epoch)

    @hookimpl
    def on_run_end(self, run: Run, status: str, error: BaseException | None) -> None:
        why = {"error": repr(error)} if error else {"reason": run.stop_reason} if run.stop_reason else {}
        seconds = round(time.monotonic() - self._run_began, 2)
        log.info(f"run {status}", **why, iteration=run.iteration, seconds=seconds, metrics=self._latest)
