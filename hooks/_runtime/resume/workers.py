"""Has a loader's workers send their generators along with each batch, and start from saved ones."""

from __future__ import annotations

import dataclasses
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from .generators import Snapshot, find_generators, restore
from .passes import KEPT_BATCHES
from .quick_states import Packed, pack_generators, unpack_generators

_logs: weakref.WeakValueDictionary[bytes, WorkerLog] = weakref.WeakValueDictionary()


class WorkerLog:
    """In the training process: each worker's generators after each of its latest batches."""

    def __init__(self, loader: Any, starting: list[Snapshot] | None) -> None:
        self._key = os.urandom(8)
        self._kept = KEPT_BATCHES // loader.num_workers + loader.prefetch_factor + 2
        self._counts = [0] * loader.num_workers
        self._states: list[dict[int, Packed | None]] = [
            {0: (None, None, one) if one else None} for one in starting or [{}] * loader.num_workers
        ]
        self.agent = _Agent(self._key, loader.collate_fn, loader.worker_init_fn, starting)
        _logs[self._key] = self

    def restart(self) -> None:
        """Persistent workers begin a new pass, with the generators that they have."""
        self._states = [{0: states[count]} for states, count in zip(self._states, self._counts, strict=True)]
        self._counts = [0] * len(self._counts)

    def note(self, worker: int, state: Packed) -> None:
        count = self._counts[worker] + 1
        self._states[worker][count] = state
        self._states[worker].pop(count - self._kept, None)
        self._counts[worker] = count

    @property
    def batches(self) -> int:
        return sum(self._counts)

    def after(self, rounds: int | None) -> list[Snapshot | None]:
        """After so many batches each, or else the latest. `None` for a worker that is as it started."""
        counts = self._counts if rounds is None else [rounds] * len(self._counts)
        packed = [states.get(count) for states, count in zip(self._states, counts, strict=True)]
        return [unpack_generators(state) if state else None for state in packed]


@dataclasses.dataclass
class _Agent:
    """In a worker: its `worker_init_fn` and its `collate_fn`, around the user's."""

    key: bytes
    collate_fn: Callable[[Any], Any]
    init_fn: Callable[[int], None] | None
    starting: list[Snapshot] | None
    worker: int = 0
    own: dict[str, Any] = dataclasses.field(default_factory=dict)

    def set_up(self, worker: int) -> None:
        if self.init_fn is not None:
            self.init_fn(worker)
        dataset = sys.modules["torch"].utils.data.get_worker_info().dataset
        self.worker = worker
        self.own = find_generators(dataset=dataset, collate_fn=self.collate_fn)
        restore(self.starting[worker] if self.starting else None, self.own)

    def collate(self, rows: Any) -> _Envelope:
        batch = self.collate_fn(rows)
        return _Envelope((self.key, self.worker, pack_generators(self.own), batch))


@dataclasses.dataclass
class _Envelope:
    """It unpickles as the bare batch, so nothing between the worker and the step ever sees it."""

    contents: tuple[bytes, int, Packed, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self.contents


def _receive(key: bytes, worker: int, state: Packed, batch: Any) -> Any:
    if log := _logs.get(key):
        log.note(worker, state)
    return batch
