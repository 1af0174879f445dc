"""Where this process stands among the ranks, and how they exchange a word. Never imports torch itself."""

from __future__ import annotations

import itertools
import os
import sys
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from .._values.logging import get_logger

T = TypeVar("T")
_SLOT_BYTES = 255

log = get_logger("trainhooks")
_channels: weakref.WeakKeyDictionary[Any, tuple[Any, str]] = weakref.WeakKeyDictionary()
_groups_made = itertools.count()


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


def warn_of_unjoined_tasks() -> None:
    if (tasks := _variable("SLURM_STEP_NUM_TASKS") or 1) > 1:
        log.warning(
            f"Slurm has started {tasks} tasks, but there is no process group, so each is taken for rank 0. "
            f"That is right for independent trials; for one job, call init_process_group before the run"
        )


def exchange(news: T | None) -> dict[int, T]:
    """Every rank's news, by rank. While all news is short, as nearly always, it costs one tiny collective."""
    distributed = _process_group()
    if distributed is None:  # the user has already torn the group down
        return {} if news is None else {0: news}
    import pickle

    torch = sys.modules["torch"]
    group, device = _channel(distributed)
    # A rank's slot holds the length of its news, and as much of the news as fits.
    packed = b"" if news is None else pickle.dumps(news)
    own = bytearray([min(len(packed), _SLOT_BYTES), *packed[:_SLOT_BYTES]]).ljust(1 + _SLOT_BYTES)
    slots = torch.empty(distributed.get_world_size(), len(own), dtype=torch.uint8, device=device)
    distributed.all_gather(list(slots), torch.frombuffer(own, dtype=torch.uint8).to(device), group=group)
    lengths = slots[:, 0].tolist()
    everyone: list[T | None] = [None] * len(lengths)
    if _SLOT_BYTES in lengths:
        distributed.all_gather_object(everyone, news, group=group)
        return {rank: item for rank, item in enumerate(everyone) if item is not None}
    return {rank: pickle.loads(bytes(slots[rank, 1:].tolist())) for rank, size in enumerate(lengths) if size}


def add_up(numbers: Sequence[float]) -> list[float]:
    """The sum of each number over the ranks, by one all-reduce."""
    if (distributed := _process_group()) is None:
        return list(numbers)
    torch = sys.modules["torch"]
    group, device = _channel(distributed)
    sums = torch.tensor(numbers, dtype=torch.float64, device=device)
    distributed.all_reduce(sums, group=group)
    return list(sums.tolist())


def _channel(distributed: Any) -> tuple[Any, str]:
    """A group and a device to talk through.

    NCCL would use the current device, which is the first on every rank until the user sets another.
    """
    world = distributed.group.WORLD
    if world not in _channels:
        backend = str(distributed.get_backend())
        if "gloo" in backend or "cpu" in backend or backend == "mpi":
            _channels[world] = None, "cpu"
        elif group := _side_group(distributed, world):
            _channels[world] = group, "cpu"
        else:
            log.warning("gloo cannot connect the ranks, so set each rank's device before the run")
            _channels[world] = None, sys.modules["torch"].accelerator.current_accelerator().type
    return _channels[world]


def _side_group(distributed: Any, world: Any) -> Any:
    """A gloo group that waits as long as the user's does, or `None` on all ranks if any could not join."""
    # Private to torch: a group's timeout cannot be read or changed in any other way.
    timeout = world._get_backend(world._device_types[0]).options._timeout
    store = distributed.PrefixStore(f"trainhooks/{next(_groups_made)}", world.get_group_store())

    def count_yes(question: str, is_yes: bool) -> int:
        store.add(f"{question}/yes", is_yes)
        if store.add(f"{question}/all", 1) == world.size():
            store.set(question, "answered")
        store.wait([question], timeout)
        return int(store.add(f"{question}/yes", 0))

    count_yes("ready", True)
    try:
        # If one rank fails here, the others wait for it: so not for long.
        group = distributed.new_group(backend="gloo", timeout=timedelta(seconds=15 + world.size() / 10))
        distributed.distributed_c10d._set_pg_timeout(timeout, group)
    except RuntimeError:
        group = None
    return group if count_yes("joined", group is not None) == world.size() else None


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    ready = distributed is not None and distributed.is_available() and distributed.is_initialized()
    return distributed if ready else None


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
