"""What a plugin knows of the run that it is in, and what it may ask of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from time import time
from typing import TYPE_CHECKING, Any

from .specs import Kind

if TYPE_CHECKING:
    from ._courier import Courier
    from ._dispatch import PluginStats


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
    ) -> None:
        self.id = id
        self.kind = kind
        self.framework = framework
        self.rank = rank
        self.world_size = world_size
        self.resumed = resumed
        self.stop_reason: str | None = None
        self._iteration = 0
        self._epoch = 0
        self._time: float | None = None
        # Weak, so that a plugin which keeps the run does not keep the trainer and its model.
        self._courier: Callable[[], Courier | None] = _nothing
        self._native: Callable[[], Any] = _nothing

    @property
    def iteration(self) -> int:
        """Training batches completed so far, earlier runs of a resumed job included."""
        return self._iteration

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the last one entered; 0 before the first."""
        return self._epoch

    @property
    def time(self) -> float:
        """Seconds since 1970: now or, in a replay or a relay, when the current event happened."""
        return time() if self._time is None else self._time

    @property
    def native(self) -> Any:
        """The engine or trainer; `None` in a replay or a plain loop."""
        return self._native()

    def log_metrics(self, metrics: Mapping[str, Any], stage: str = "system") -> None:
        """Send summary metrics to all plugins, once the current event has reached them. Thread-safe."""
        if courier := self._courier():
            courier.post_metrics(metrics, stage)

    def log_params(self, params: object) -> None:
        """Send params to all plugins, once the current event has reached them. Thread-safe."""
        if courier := self._courier():
            courier.post_params(params)

    def stop(self, reason: str = "stop requested") -> None:
        """End training cleanly. The first reason stands. Safe in a thread or a signal handler."""
        if self._courier() and self.stop_reason is None:
            self.stop_reason = str(reason)

    def stats(self) -> dict[str, PluginStats]:
        """Each plugin's calls, failures and time in this run so far; empty in a replay."""
        courier = self._courier()
        return courier.dispatcher.stats() if courier else {}

    def _bind(self, courier: Courier, native: object) -> None:
        self._courier = weakref.ref(courier)
        try:
            self._native = weakref.ref(native)
        except TypeError:
            self._native = lambda: native

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_courier": _nothing, "_native": _nothing}

    def __repr__(self) -> str:
        return f"<Run {self.id} kind={self.kind} framework={self.framework} rank={self.rank}>"


def _nothing() -> None:
    return None
