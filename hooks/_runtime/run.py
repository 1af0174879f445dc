"""What a plugin knows of the run that it is in, and what it may ask of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from time import time
from typing import Any

from ..specs import Kind
from .counters import Counters
from .dispatch import PluginStats
from .queue import EventQueue
from .reading import Reading


class Run:
    """One `fit()`, `test()`, `engine.run()` or `hooks.loop()`, as every hook receives it.

    In a replay or a relay it only describes: `log_metrics`, `log_params` and `stop` do nothing.
    """

    def __init__(
        self,
        *,
        id: str,
        kind: Kind = "fit",
        framework: str = "loop",
        rank: int = 0,
        world_size: int = 1,
        resumed: bool = False,
        counters: Counters | None = None,
        queue: EventQueue | None = None,
        native: object = None,
        reading: Reading | None = None,
    ) -> None:
        self.id = id
        self.kind = kind
        self.framework = framework
        self.rank = rank
        self.world_size = world_size
        self.resumed = resumed
        self.stop_reason: str | None = None
        self._counters = counters or Counters()
        # Weak, so that a plugin which keeps the run does not keep the trainer and its model.
        self._queue: Callable[[], EventQueue | None] = _weakly(queue)
        self._reading: Callable[[], Reading | None] = _weakly(reading)
        self._native = _weakly(native)

    @property
    def iteration(self) -> int:
        """Training batches completed so far, earlier runs of a resumed job included."""
        return self._counters.iteration

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the last one entered; 0 before the first."""
        return self._counters.epoch

    @property
    def time(self) -> float:
        """Seconds since 1970: now or, in a replay or a relay, when the current event happened."""
        return time() if self._counters.time is None else self._counters.time

    @property
    def native(self) -> Any:
        """The engine or trainer; `None` in a replay or a plain loop."""
        return self._native()

    @property
    def live(self) -> bool:
        """False in a replay or a relay."""
        return self._queue() is not None

    @property
    def reading(self) -> Reading:
        """How the framework reads its training data, as its adapter has declared."""
        return self._reading() or Reading()

    def log_metrics(self, metrics: Mapping[str, Any], stage: str = "system") -> None:
        """Send summary metrics to all plugins, once the current event has reached them. Thread-safe."""
        if queue := self._queue():
            queue.post_metrics(metrics, stage)

    def log_params(self, params: object) -> None:
        """Send params to all plugins, once the current event has reached them. Thread-safe."""
        if queue := self._queue():
            queue.post_params(params)

    def stop(self, reason: str = "stop requested") -> None:
        """End training cleanly. The first reason stands. Safe in a thread or a signal handler."""
        if self.live and self.stop_reason is None:
            self.stop_reason = str(reason)

    def stats(self) -> dict[str, PluginStats]:
        """Each plugin's calls, failures and time in this run so far; empty in a replay."""
        queue = self._queue()
        return queue.dispatcher.stats() if queue else {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **dict.fromkeys(("_queue", "_native", "_reading"), _nothing)}

    def __repr__(self) -> str:
        return f"<Run {self.id} kind={self.kind} framework={self.framework} rank={self.rank}>"


def _weakly(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _nothing() -> None:
    return None
