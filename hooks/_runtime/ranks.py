"""Where this process stands among the ranks, and how they exchange a word. Never imports torch itself."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Place(NamedTuple):
    """This process among the ranks of its job."""

    rank: int
    world_size: int
    connected: bool  # whether a `torch.distributed` process group exists
    is_first: bool  # false also where a launcher has told too little to give a rank


def find_place() -> Place:
    """This process's place: from `torch.distributed`, or else from the launcher's variables.

    In a run, use `run.rank` and `run.world_size` instead: the framework may know better.
    """
    if distributed := _process_group():
        return Place(distributed.get_rank(), distributed.get_world_size(), True, not distributed.get_rank())
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    is_first = not (_variable("LOCAL_RANK") if rank is None else rank)
    if rank is None or world_size is None:
        return Place(0, 1, False, is_first)
    return Place(rank, world_size, False, is_first)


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


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    ready = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return distributed if ready else None


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
