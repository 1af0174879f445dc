"""Sends a run to Comet's server, one acknowledged batch at a time. Runs in the helper."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Mapping
from time import monotonic
from typing import Any

from trainhooks import Run, get_logger, hookimpl

from ._rate import Pacer, Thinner
from ._sender import Sender
from ._wire import NoAnswer, Point, Server

CHECK_SECONDS = 3.0
PARAMS_PER_MINUTE = 10_000
# Above the relay's flush size, so that a flush is as a rule one request, which arrives whole or not at all.
_MAX_BATCH = 2_000

log = get_logger("comet")


class OnlineSender(Sender):
    """Every method may be called again after it raised, and then repeats only what was not acknowledged."""

    def __init__(self, *, api_key: str, rate_limit: int, **options: Any) -> None:
        super().__init__(**options)
        self._api_key = api_key
        self._thinner = Thinner(rate_limit or math.inf)
        self._metric_pacer, self._param_pacer = Pacer(rate_limit or math.inf), Pacer(PARAMS_PER_MINUTE)
        self._timeout: float | None = CHECK_SECONDS
        self._in_doubt: list[Point] = []
        self._next_beat = 0.0
        self._gatherer: Any = None
        self._introduced = self._said_thinning = False

    @hookimpl
    def on_run_start(self) -> None:
        # Training waits for the first attempt only.
        timeout, self._timeout = self._timeout, None
        self._server = Server(self._api_key, self.key, timeout)
        log.info("experiment is live", url=self._server.join(self.workspace, self.project_name))

    @hookimpl
    def on_metrics(
        self, run: Run, metrics: Mapping[str, float], stage: str, scope: str, iteration: int, epoch: int
    ) -> None:
        points = self.points(run, metrics, stage, iteration, epoch)
        self.metrics += self._thinner.admit(points, run.time, is_batch=scope == "batch")
        if not self._said_thinning and self._thinner.dropped:
            self._said_thinning = True
            log.warning(
                "thinning batch metrics to stay under Comet's rate limit; the journal keeps them all",
                from_iteration=iteration,
            )

    def flush(self) -> None:
        if not self._introduced:
            self._introduce()
        for name in list(self.others):
            self._server.send_other(name, self.others[name])
            del self.others[name]
        while self.params:
            count = self._param_pacer.wait_for_room(min(len(self.params), _MAX_BATCH))
            self._server.send_params(self.params[:count])
            self._param_pacer.count(count)
            del self.params[:count]
        while self.metrics:
            count = self._send_some_metrics()
            self._metric_pacer.count(count)
            del self.metrics[:count]
        if monotonic() >= self._next_beat:
            self._next_beat = monotonic() + self._server.beat()

    @hookimpl
    def on_run_end(self, run: Run, status: str, error: BaseException | None) -> None:
        crash = self.note_end(run, status, error)
        self.metrics += self._thinner.rest()
        self.flush()
        if self._gatherer is not None:
            gatherer, self._gatherer = self._gatherer, None
            gatherer.end()
            self._scratch.cleanup()
        self._server.send_state(alive=False, error=crash)
        if self._said_thinning:
            thinner = self._thinner
            log.warning(
                f"thinned {thinner.dropped:,} of {thinner.offered:,} values; the journal has them all"
            )

    def _introduce(self) -> None:
        self._server.send_state(alive=True)  # a resume clears the mark of an earlier crash
        if self.tags:
            self._server.send_tags(self.tags)
        if self.sdk_options:
            self._scratch = tempfile.TemporaryDirectory()
            self._gatherer = self.start_sdk(self._scratch.name, self._api_key)
        self._introduced = True

    def _send_some_metrics(self) -> int:
        # A batch that got no answer may have arrived all the same. Ask before sending it again.
        batch = self._in_doubt
        if not (batch and self._server.has_metric(batch[-1])):
            self._in_doubt = []
            batch = self.metrics[: self._metric_pacer.wait_for_room(min(len(self.metrics), _MAX_BATCH))]
            try:
                self._server.send_metrics(batch)
            except NoAnswer:
                self._in_doubt = batch
                raise
        self._in_doubt = []
        return len(batch)
