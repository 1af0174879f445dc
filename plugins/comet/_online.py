"""Sends a run to Comet's server, one acknowledged batch at a time. Runs in the helper."""

from __future__ import annotations

import math
import tempfile
from bisect import bisect_left
from time import monotonic
from typing import Any

from trainhooks import Run, get_logger, hookimpl
from trainhooks.specs import Scope, Status
from trainhooks.support import WarnOnce

from ._rate import Pacer, Thinner
from ._sender import SUPERSEDED_BY, SUPERSEDED_TAG, CometSender
from ._wire import MAX_BATCH, Asset, NoAnswer, Point, Refused, Server

CHECK_SECONDS = 3.0
PARAMS_PER_MINUTE = 10_000

log = get_logger("comet")
# A job's runs share the limit, as when a resume delivers what an earlier one left.
_metric_pacer = Pacer()
_param_pacer = Pacer()


class OnlineSender(CometSender):
    """Every method may be called again after it raised, and then repeats only what was not acknowledged."""

    def __init__(self, **options: Any) -> None:
        self._rate_limit = options["rate_limit"] or math.inf
        super().__init__(int(min(self._rate_limit, MAX_BATCH)), **options)
        self._thinner = Thinner(self._rate_limit)
        self._timeout: float | None = CHECK_SECONDS  # training waits for the first attempt only
        self._next_beat = 0.0
        self._gatherer: Any = None
        self._is_introduced = False
        self._warn_once = WarnOnce(log)
        self._marks = self.outbox(lambda calls: calls[0](), 1)

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        super().on_run_start(run)
        self._in_doubt = self.place.may_repeat
        timeout = self._timeout
        self._timeout = None
        self._server = Server(self.options["api_key"], self.place.key, timeout)
        log.info("experiment is live", url=self._server.join(**self.where))

    def add_points(self, points: list[Point], scope: Scope) -> None:
        if points:
            now = points[0].milliseconds / 1000
            super().add_points(self._thinner.admit(points, now, is_batch=scope == "batch"), scope)
        if self._thinner.dropped:
            self._warn_once(
                "thinning batch metrics to stay under Comet's rate limit; the journal keeps them all"
            )

    def send_other(self, name: str, value: object) -> None:
        self._server.send_other(name, value)

    def send_params(self, points: list[Point]) -> None:
        with _param_pacer.room_for(len(points), PARAMS_PER_MINUTE):
            self._server.send_params(points)

    def send_metrics(self, points: list[Point]) -> None:
        # Points that got no answer, or that a killed helper sent, may have arrived. They went in this order.
        if self._in_doubt:
            points = points[bisect_left(points, True, key=lambda point: not self._server.has_metric(point)) :]
            if not points:
                return
        self._in_doubt = False
        try:
            with _metric_pacer.room_for(len(points), self._rate_limit):
                self._server.send_metrics(points)
        except NoAnswer:
            self._in_doubt = True
            raise

    def send_asset(self, asset: Asset) -> None:
        self._server.send_asset(asset)

    def refusal(self, error: Exception) -> str | None:
        if not isinstance(error, Refused):
            return None
        # A revoked key or a deleted experiment is a 400 too. Then this raises, and nothing is dropped.
        self._server.check_access()
        return str(error)

    def flush(self) -> bool:
        if not self._is_introduced:
            self._introduce()
        is_complete = super().flush()
        if monotonic() >= self._next_beat and not self.place.newer_status:
            self._next_beat = monotonic() + self._server.beat()
        return is_complete

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        super().on_run_end(run, status, error)
        super().add_points(self._thinner.rest(), "batch")
        crash = self.note_end(run, status, error)
        self.flush()
        if self._gatherer is not None:
            self._gatherer.end()
            self._scratch.cleanup()
        if not self.place.newer_status:
            self._server.send_state(alive=False, error=crash)
        thinner = self._thinner
        if thinner.dropped:
            log.warning(
                f"thinned {thinner.dropped:,} of {thinner.offered:,} values; the journal has them all"
            )

    def _introduce(self) -> None:
        if not self.place.newer_status:
            self._server.send_state(alive=True)  # a resume clears the mark of an earlier crash
            if self.sdk_options:
                self._scratch = tempfile.TemporaryDirectory()
                self._gatherer = self.start_sdk(self._scratch.name, self.options["api_key"])
        if self.tags:
            self._marks.add("tags", lambda: self._server.send_tags(self.tags))
        if self.place.supersedes:
            old = Server(self.options["api_key"], self.place.supersedes, None)
            self._marks.add(SUPERSEDED_TAG, lambda: old.send_tags([SUPERSEDED_TAG]))
            self._marks.add(SUPERSEDED_BY, lambda: old.send_other(SUPERSEDED_BY, self.place.key))
        self._is_introduced = True
