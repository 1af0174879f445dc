"""One readable log line for each epoch and run."""

from __future__ import annotations

import time
from collections.abc import Mapping

from trainhooks import Run, get_logger, hookimpl
from trainhooks.support import Count, checked

__all__ = ["Log"]

log = get_logger(__name__)


class Log:
    """Logs the start, each epoch and the end at INFO, with the latest value of each metric in it.

    Args:
        every: Also log a line at every Nth iteration.
    """

    @checked
    def __init__(self, every: Count | None = None) -> None:
        self._every = every
        if every is None:
            self._at_iteration_end = None  # type: ignore[assignment]

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._latest: dict[str, float] = {}
        self._run_began = time.monotonic()
        self.on_epoch_start()
        log.info("run started", kind=run.kind, framework=run.framework, resumed=run.resumed)

    @hookimpl
    def on_epoch_start(self) -> None:
        self._of_epoch: dict[str, float] = {}
        self._epoch_began = time.monotonic()

    @hookimpl
    def on_metrics(self, metrics: Mapping[str, float], stage: str) -> None:
        named = {f"{stage}/{name}": value for name, value in metrics.items()}
        self._latest |= named
        self._of_epoch |= named

    @hookimpl(specname="on_iteration_end")
    def _at_iteration_end(self, run: Run, iteration: int, epoch: int) -> None:
        if self._every and not iteration % self._every:
            planned = {} if run.total_iterations is None else {"of": run.total_iterations}
            log.info("training", epoch=epoch, iteration=iteration, **planned, metrics=self._of_epoch)

    @hookimpl
    def on_epoch_end(self, epoch: int, iteration: int) -> None:
        seconds = round(time.monotonic() - self._epoch_began, 2)
        log.info("epoch ended", epoch=epoch, iteration=iteration, seconds=seconds, metrics=self._of_epoch)

    @hookimpl
    def on_run_end(self, run: Run, status: str, error: BaseException | None) -> None:
        why = {"error": repr(error)} if error else {"reason": run.stop_reason} if run.stop_reason else {}
        seconds = round(time.monotonic() - self._run_began, 2)
        log.info(f"run {status}", **why, iteration=run.iteration, seconds=seconds, metrics=self._latest)
