"""Makes all ranks stop, fail, save or skip an update at the same iteration.

In one process, a request or a failure holds at once. If the run is `shared`, it waits for `agree`.
"""

from __future__ import annotations

from typing import NamedTuple

from .._values.errors import OtherRankError, describe
from .._values.logging import get_logger
from .._values.secrets import redact
from .dispatch import Failures
from .ranks import exchange
from .saved import RankPart
from .state import IN_BATCH, IN_EPOCH, OUTSIDE, READ, RunState

log = get_logger("trainhooks")


class _News(NamedTuple):
    failure: str | None = None
    stop_reason: str | None = None
    requeue: bool = False
    stop_saves: bool = True
    save: bool = False
    skip: bool = False
    shared: dict[str, object] | None = None
    part: RankPart | None = None


def agree(state: RunState, failures: Failures, *, gather: bool = False) -> None:
    """Raise on every rank if a plugin failed on any. Otherwise take over what any rank has asked for.

    With `gather`, each rank also hands over its part of a checkpoint.
    """
    state.agreement_due = False
    # An agreement on skipping an update is in mid-step, where plugins must not hold the ranks up.
    queue = state.queue if state.shared and state.skip is None and state.queue and state.queue.idle else None
    if queue:
        queue.deliver("on_agreement_start")
    if state.shared:
        own = _News(
            failure=None if failures.fatal is None else redact(describe(failures.fatal)),
            stop_reason=state.stop_reason,
            requeue=state.requeue,
            stop_saves=state.stop_saves,
            save=state.checkpoint_requested_at is not None,
            skip=bool(state.skip),
            shared=state.unsent_news or None,
            part=state.bookmark.own_part() if gather and state.bookmark else None,
        )
        state.unsent_news = {}
        if own.save:  # only then, since a signal may set it at any moment
            state.checkpoint_requested_at = None
        heard = exchange(None if own == _News() else tuple(own))  # a plain tuple pickles shorter
        everyone = {rank: _News._make(news) for rank, news in heard.items()}
        for rank, news in everyone.items():
            _hear(state, failures, rank, news)
        if gather and state.bookmark:
            state.bookmark.keep_parts([news.part for news in everyone.values() if news.part])
    failures.raise_fatal()
    if queue:
        queue.deliver("on_agreement_end")


def _hear(state: RunState, failures: Failures, rank: int, news: _News) -> None:
    if news.failure is not None and failures.fatal is None:
        failures.fatal = OtherRankError(f"a plugin failed on rank {rank}: {news.failure}")
    if news.stop_reason is not None and not state.stop_agreed:  # the lowest rank's stands
        state.stop_reason = news.stop_reason
        state.requeue = news.requeue
        state.stop_agreed = True
    state.stop_saves &= news.stop_saves
    if news.save and state.checkpoint_agreed_at is None:
        state.checkpoint_agreed_at = state.finished
    if news.skip:
        state.skip = True
    for topic, value in (news.shared or {}).items():
        state.news.setdefault(topic, {})[rank] = value


def is_stop_asked(state: RunState) -> bool:
    return state.stop_agreed if state.shared else state.stop_reason is not None


def is_stop_due(state: RunState) -> bool:
    """A stop waits for the update in hand, and for the one after which a requested checkpoint is saved."""
    if state.stopping or not is_stop_asked(state):
        return state.stopping
    is_checkpoint_awaited = _requested_at(state) is not None and not is_checkpoint_overdue(state)
    if state.stop_after is None:
        state.stop_after = state.finished if is_checkpoint_awaited else -1
        if state.world_size > 1 and state.kind == "fit" and not state.shared:
            log.warning("this rank stops alone: no torch.distributed process group joins it to the others")
    waits = (
        (is_checkpoint_awaited and state.last_update <= state.stop_after)
        or (state.phase in (IN_EPOCH, IN_BATCH) and state.gradients_pending)
        # No resume would come back for this epoch's scheduler step and validation.
        or (state.phase is READ and state.epoch_finished)
    )
    state.stopping = not (waits and state.stop_saves)
    return state.stopping


def is_checkpoint_overdue(state: RunState) -> bool:
    requested_at = _requested_at(state)
    return requested_at is not None and state.last_update > requested_at


def take_checkpoint(state: RunState) -> bool:
    """Whether to save now. A checkpoint holds no gradients, so this is after an update or an epoch."""
    if _requested_at(state) is None or not state.stop_saves:
        return False
    is_after_epoch = state.epoch_finished and state.finished > state.run_start
    if not (
        is_after_epoch or (is_checkpoint_overdue(state) and state.at_update and state.phase is not OUTSIDE)
    ):
        return False
    setattr(state, "checkpoint_agreed_at" if state.shared else "checkpoint_requested_at", None)
    return True


def _requested_at(state: RunState) -> int | None:
    return state.checkpoint_agreed_at if state.shared else state.checkpoint_requested_at
