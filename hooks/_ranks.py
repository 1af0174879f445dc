"""Where this process stands among the ranks, and how they exchange a word. Never imports torch itself."""

from __future__ import annotations

import os
import sys
from typing import Any, TypeVar

from ._dispatch import Failures
from ._errors import OtherRankError, describe
from ._secrets import redact

T = TypeVar("T")


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    ready = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return distributed if ready else None


def detect() -> tuple[int, int]:
    """This process's rank and the world size: from `torch.distributed`, or else from the launcher."""
    if distributed := _process_group():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else (0, 1)


def can_exchange(world_size: int) -> bool:
    distributed = _process_group()
    return world_size > 1 and distributed is not None and distributed.get_world_size() == world_size


def exchange(news: T | None) -> dict[int, T]:
    """Every rank's news, by rank. When there is none, as nearly always, it costs one tiny all-reduce."""
    torch, distributed = sys.modules["torch"], _process_group()
    if distributed is None:  # the user has already torn the group down
        return {} if news is None else {0: news}
    backend = str(distributed.get_backend())
    device = "cpu" if "gloo" in backend or "cpu" in backend else torch.accelerator.current_accelerator()
    anyone = torch.tensor([news is not None], dtype=torch.int32, device=device or "cpu")
    distributed.all_reduce(anyone)
    if not anyone.item():
        return {}
    everyone: list[T | None] = [None] * distributed.get_world_size()
    distributed.all_gather_object(everyone, news)
    return {rank: item for rank, item in enumerate(everyone) if item is not None}


def agree(failures: Failures, stop_reason: str | None) -> str | None:
    """Raise on every rank if a plugin failed on any. Otherwise return the lowest rank's reason to stop."""
    failure = None if failures.fatal is None else redact(describe(failures.fatal))
    news = exchange(None if failure is None and stop_reason is None else (failure, stop_reason))
    for rank, (failure, _) in news.items():
        if failure is not None and failures.fatal is None:
            failures.fatal = OtherRankError(f"a plugin failed on rank {rank}: {failure}")
    failures.raise_fatal()
    return news[min(news)][1] if news else None
