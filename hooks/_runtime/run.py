"""What a plugin knows of the run that it is in, and what it may ask of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from time import time
from typing import Any

from ..specs import ArtifactKind, Kind
from .artifacts import ArtifactStore, LogsArtifacts
from .counters import Counters, Requests
from .dispatch import PluginStats
from .parts import Need, Parts, weakly
from .queue import EventQueue
from .reading import Reading

_STAGES = {"fit": "train", "validate": "val", "test": "test"}


@dataclasses.dataclass
class Live:
    """What only a live run has. It leads to the trainer, so `Run` holds it weakly."""

    queue: EventQueue
    requests: Requests
    artifacts: ArtifactStore
    reading: Reading | None


class Run(LogsArtifacts):
    """One `fit()`, `test()`, `engine.run()` or `hooks.loop()`, as every hook receives it.

    In a replay or a relay it only describes: its methods do nothing.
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
        job_id: str | None = None,
        parent_id: str | None = None,
        name: str | None = None,
        total_iterations: int | None = None,
        counters: Counters | None = None,
        parts: Parts | None = None,
        live: Live | None = None,
        native: object = None,
    ) -> None:
        self.id = id
        self.kind = kind
        self.framework = framework
        self.rank = rank
        self.world_size = world_size
        self.resumed = resumed
        self.job_id = job_id or id
        self.parent_id = parent_id
        self.name = name
        self.total_iterations = total_iterations
        self.stop_reason: str | None = None
        self._counters, self._parts = counters or Counters(), parts or Parts()
        # Weak, so that a plugin which keeps the run does not keep the trainer and its model.
        self._live: Callable[[], Live | None] = weakly(live)
        self._native = weakly(native)

    @property
    def iteration(self) -> int:
        """Training batches completed so far, earlier runs of a resumed job included."""
        return self._counters.iteration

    @property
    def epoch(self) -> int:
        """The epoch in progress, or else the last one entered; 0 before the first."""
        return self._counters.epoch

    @property
    def step(self) -> int:
        """Iterations so far that ended in an update, skipped or not; `iteration` if that is not known."""
        counters = self._counters
        return counters.iteration if counters.step is None else counters.step

    @property
    def model(self) -> Any:
        """The user's own module, without DDP or compile wrappers; `None` if unknown, and in a replay."""
        return self._parts.model()

    @property
    def optimizers(self) -> tuple[Any, ...]:
        """The torch optimizers; empty if unknown, and in a replay."""
        return tuple(optimizer for held in self._parts.optimizers if (optimizer := held()) is not None)

    @property
    def scaler(self) -> Any:
        """The GradScaler, if one is in use. Gradients that overflow are then no fault."""
        return self._parts.scaler()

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
        return self._live() is not None

    @property
    def reading(self) -> Reading:
        """How the framework reads its training data, as its adapter has declared."""
        live = self._live()
        return (live and live.reading) or Reading()

    def log_metrics(self, metrics: Mapping[str, Any], stage: str = "system") -> None:
        """Send summary metrics to all plugins, once the current event has reached them. Thread-safe."""
        if live := self._live():
            live.queue.post_metrics(metrics, stage)

    def log_params(self, params: object) -> None:
        """Send params to all plugins, once the current event has reached them. Thread-safe."""
        if live := self._live():
            live.queue.post_params(params)

    def stop(self, reason: str = "stop requested") -> None:
        """End training cleanly. The first reason stands. Safe in a thread or a signal handler."""
        if self.live and self.stop_reason is None:
            self.stop_reason = str(reason)

    def skip_update(self) -> None:
        """In `on_gradients`: leave the weights and the optimizer's state as they are, on every rank."""
        if live := self._live():
            if live.requests.skip is None:
                raise RuntimeError("an update can be skipped only in on_gradients")
            live.requests.skip = True

    def request_checkpoint(self) -> None:
        """Have the framework save after the next update. Safe in a thread or a signal handler."""
        if (live := self._live()) and self.kind == "fit" and live.requests.checkpoint_after is None:
            live.requests.checkpoint_after = self._counters.progress.iteration

    def share(self, topic: str, news: object = None) -> dict[int, Any]:
        """Tell all ranks some small, plain data at their next agreement, in place of any that still waits.

        Returns the latest news on the topic that has come from each rank. Without `news` it only asks.
        """
        if not (live := self._live()):
            return {}
        if news is not None:
            live.requests.untold[topic] = news
        return dict(live.requests.heard.get(topic, {}))

    def require(self, need: Need, *, plugin: str) -> None:
        """In `on_run_start`: raise a `ConfigError` that names the fix, unless the run has what is needed.

        That is its `"model"`, all of its `"weights"` on this rank, or its optimizers' `"gradients"`.
        """
        self._parts.require(need, plugin)

    def stats(self) -> dict[str, PluginStats]:
        """Each plugin's calls, failures and time in this run so far; empty in a replay."""
        live = self._live()
        return live.queue.dispatcher.stats() if live else {}

    def _log_artifact(self, kind: ArtifactKind, name: str, value: Any, stage: str | None) -> None:
        if live := self._live():
            in_progress = (self._counters.stages or [_STAGES[self.kind]])[-1]
            live.artifacts.add(kind, name, value, in_progress if stage is None else stage, self.iteration)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **dict.fromkeys(("_live", "_native"), _nothing)}

    def __repr__(self) -> str:
        return f"<Run {self.id} kind={self.kind} framework={self.framework} rank={self.rank}>"


def _nothing() -> None:
    return None
