"""Sends a run to Comet's server, one acknowledged batch at a time. Runs in the helper."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable
from time import monotonic
from typing import Any

from trainhooks import Charts, Run, get_logger, hookimpl
from trainhooks.specs import Scope, Status

from ._rate import Pacer, Thinner
from ._sender import SUPERSEDED_BY, SUPERSEDED_TAG, Sender
from ._wire import MAX_BATCH, Asset, NoAnswer, Point, Refused, Server

CHECK_SECONDS = 3.0
PARAMS_PER_MINUTE = 10_000

log = get_logger("comet")


class OnlineSender(Sender):
    """Every method may be called again after it raised, and then repeats only what was not acknowledged."""

    def __init__(self, *, api_key: str, rate_limit: int, **options: Any) -> None:
        super().__init__(batch_size=min(rate_limit or MAX_BATCH, MAX_BATCH), **options)
        self._api_key = api_key
        self._thinner = Thinner(rate_limit or math.inf)
        self._metric_pacer, self._param_pacer = Pacer(rate_limit or math.inf), Pacer(PARAMS_PER_MINUTE)
        self._timeout: float | None = CHECK_SECONDS
        self._next_beat = 0.0
        self._gatherer: Any = None
        self._introduced = self._said_thinning = self._in_doubt = False

    @hookimpl
    def on_run_start(self) -> None:
        # Training waits for the first attempt only.
        timeout, self._timeout = self._timeout, None
        self._server = Server(self._api_key, self.key, timeout)
        log.info("experiment is live", url=self._server.join(self.workspace, self.project_name))

    def admit(self, points: list[Point], at: Charts.Moment, scope: Scope) -> list[Point]:
        points = self._thinner.admit(points, at.time, is_batch=scope == "batch")
        if not self._said_thinning and self._thinner.dropped:
            self._said_thinning = True
            log.warning(
                "thinning batch metrics to stay under Comet's rate limit; the journal keeps them all",
                from_step=at.step,
            )
        return points

    def send_other(self, name: str, value: object) -> str | None:
        return self._refusal_of(self._server.send_other, name, value)

    def send_params(self, points: list[Point]) -> str | None:
        return self._paced(self._param_pacer, self._server.send_params, points)

    def send_metrics(self, points: list[Point]) -> str | None:
        # A batch that got no answer may have arrived all the same. Ask before sending it again.
        if self._in_doubt and self._server.has_metric(points[-1]):
            self._in_doubt = False
            self._metric_pacer.count(len(points))
            return None
        self._in_doubt = False
        try:
            return self._paced(self._metric_pacer, self._server.send_metrics, points)
        except NoAnswer:
            self._in_doubt = True
            raise

    def send_asset(self, asset: Asset) -> str | None:
        return self._refusal_of(self._server.send_asset, asset)

    def flush(self) -> bool:
        if not self._introduced:
            self._introduce()
        is_complete = super().flush()
        if monotonic() >= self._next_beat:
            self._next_beat = monotonic() + self._server.beat()
        return is_complete

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        super().on_run_end(run, status, error)
        self.add_points(self._thinner.rest())
        crash = self.note_end(run, status, error)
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
        if self.tags and (reason := self._refusal_of(self._server.send_tags, self.tags)):
            log.warning(f"the tags were refused ({reason})")
        if old_key := self.line(self.job).supersedes:
            old = Server(self._api_key, old_key, None)
            self._refusal_of(old.send_tags, [SUPERSEDED_TAG])
            self._refusal_of(old.send_other, SUPERSEDED_BY, self.key)
        if self.sdk_options:
            self._scratch = tempfile.TemporaryDirectory()
            self._gatherer = self.start_sdk(self._scratch.name, self._api_key)
        self._introduced = True

    def _paced(self, pacer: Pacer, send: Callable[[list[Point]], None], points: list[Point]) -> str | None:
        pacer.wait_for_room(len(points), at_least=len(points))
        reason = self._refusal_of(send, points)
        pacer.count(0 if reason else len(points))
        return reason

    def _refusal_of(self, send: Callable[..., None], *arguments: Any) -> str | None:
        try:
            send(*arguments)
        except Refused as refusal:
            # A revoked key or a deleted experiment is a 400 too. Then this raises, and nothing is dropped.
            self._server.beat()
            return str(refusal)
        return None
