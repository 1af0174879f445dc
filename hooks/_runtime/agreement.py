"""Makes all ranks stop, fail, save or skip an update at the same iteration."""

from __future__ import annotations

from typing import NamedTuple

from .._values.errors import OtherRankError, describe
from .._values.logging import get_logger
from .._values.secrets import redact
from .counters import IN_BATCH, Counters, Requests
from .dispatch import Failures
from .ranks import exchange
from .run import Run

log = get_logger("trainhooks")


class _News(NamedTuple):
    failure: str | None
    stop_reason: str | None
    save: bool
    skip: bool
    shared: dict[str, object]


class Agreement:
    """In one process, a request or a failure holds at once. If it is `shared`, it waits for `reach`."""

    def __init__(
        self, run: Run, counters: Counters, requests: Requests, failures: Failures, *, shared: bool
    ) -> None:
        self._run, self._counters, self._requests, self._failures = run, counters, requests, failures
        self.shared = failures.deferred = shared
        self.due = self._stop_agreed = False
        self._saving = Requests() if shared else requests  # the request for a checkpoint that all know of
        self._stop_seen_at: int | None = None

    @property
    def stop_asked(self) -> bool:
        return self._stop_agreed if self.shared else self._run.stop_reason is not None

    @property
    def stopping(self) -> bool:
        """A stop waits for one more update if a checkpoint is to be saved after that."""
        if not self.stop_asked:
            return False
        if self._stop_seen_at is None:
            if self._run.world_size > 1 and self._run.kind == "fit" and not self.shared:
                log.warning(
                    "this rank stops alone: no torch.distributed process group joins it to the others"
                )
            is_waiting = self._saving.checkpoint_after is not None and not self.checkpoint_overdue
            self._stop_seen_at = self._counters.progress.iteration if is_waiting else -1
        return self._counters.last_update > self._stop_seen_at

    @property
    def checkpoint_overdue(self) -> bool:
        after = self._saving.checkpoint_after
        return after is not None and self._counters.last_update > after

    def take_checkpoint(self) -> bool:
        """Whether to save now. A checkpoint holds no gradients, so the last batch must be stepped."""
        counters = self._counters
        if not self.checkpoint_overdue or counters.last_update < counters.progress.iteration + (
            counters.phase is IN_BATCH
        ):
            return False
        self._saving.checkpoint_after = None
        return True

    def share_ids(self) -> None:
        if self.shared:
            run = self._run
            run.id, run.job_id, run.parent_id = exchange((run.id, run.job_id, run.parent_id))[0]

    def withdraw(self) -> None:
        """Go on alone, since the other ranks are elsewhere."""
        self.shared = self._failures.deferred = False

    def reach(self) -> None:
        """Raise on every rank if a plugin failed on any. Otherwise take over what any rank has asked for."""
        self.due, failures, requests = False, self._failures, self._requests
        if self.shared:
            failure = None if failures.fatal is None else redact(describe(failures.fatal))
            shared, requests.untold = requests.untold, {}
            save = requests.checkpoint_after is not None
            own = _News(failure, self._run.stop_reason, save, bool(requests.skip), shared)
            if own.save:  # only then, since a signal may set it at any moment
                requests.checkpoint_after = None
            for rank, news in exchange(None if own == (None, None, False, False, {}) else own).items():
                self._hear(rank, news)
        failures.raise_fatal()

    def _hear(self, rank: int, news: _News) -> None:
        if news.failure is not None and self._failures.fatal is None:
            self._failures.fatal = OtherRankError(f"a plugin failed on rank {rank}: {news.failure}")
        if news.stop_reason is not None and not self._stop_agreed:  # the lowest rank's stands
            self._run.stop_reason, self._stop_agreed = news.stop_reason, True
        if news.save and self._saving.checkpoint_after is None:
            self._saving.checkpoint_after = self._counters.progress.iteration
        if news.skip:
            self._requests.skip = True
        for topic, value in news.shared.items():
            self._requests.heard.setdefault(topic, {})[rank] = value
