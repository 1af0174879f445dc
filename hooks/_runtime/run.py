"""What a plugin knows of the run that it is in, and what it may ask of it."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from time import time
from typing import Any

from ..specs import ArtifactKind, Kind
from .artifacts import LogsArtifacts, store_artifact
from .dispatch import PluginStats
from .parts import Need, require
from .reading import Reading
from .signals import hold_if_signalled
from .state import RunState

_STAGES = {"fit": "train", "validate": "val", "test": "test"}


def _shown(field: str, meaning: str) -> Any:
    return property(attrgetter(f"_state.{field}"), doc=meaning)


class Run(LogsArtifacts):
    """One `fit()`, `test()`, `engine.run()` or `hooks.loop()`, as every hook receives it.

    In a replay or a relay it only describes: its methods do nothing.
    """

    id: str = _shown("id", "New for each run, also a resumed one.")
    kind: Kind = _shown("kind", "`fit`, `validate` or `test`.")
    framework: str = _shown("framework", "The name that the adapter gives.")
    rank: int = _shown("rank", "This process's number.")
    world_size: int = _shown("world_size", "The number of processes.")
    resumed: bool = _shown("resumed", "Whether state was loaded, or training goes on from above zero.")
    job_id: str = _shown("job_id", "Shared by a fit, its resumes and its tests.")
    parent_id: str | None = _shown("parent_id", "The fit that this run goes on from.")
    name: str | None = _shown("name", "The job's name.")
    iteration: int = _shown("iteration", "Training batches completed so far, earlier runs' included.")
    epoch: int = _shown("epoch", "The epoch in progress, or else the last one entered; 0 before the first.")
    stop_reason: str | None = _shown("stop_reason", "Why a plugin stopped the run, if one did.")
    requeue: bool = _shown("requeue", "Whether the stop leaves work to do, so that the job should run again.")
    has_scores: bool = _shown("has_scores", "Whether the loop has logged metrics of a validation or a test.")
    optimizers: tuple[Any, ...] = _shown("optimizers", "The torch optimizers; empty if unknown.")
    reading: Reading = _shown("reading", "How the framework reads its training data.")
    checkpoint_iteration: int = _shown(
        "checkpoint_iteration", "Where a checkpoint would stand now: at the last update, or the epoch's end."
    )

    def __init__(self, state: RunState) -> None:
        self._state = state

    @property
    def total_iterations(self) -> int | None:
        """The planned length. An adapter may set it."""
        return self._state.total_iterations

    @total_iterations.setter
    def total_iterations(self, planned: int | None) -> None:
        self._state.total_iterations = planned

    @property
    def step(self) -> int:
        """Iterations so far that ended in an update, skipped or not; `iteration` if that is not known."""
        return self._state.iteration if self._state.step is None else self._state.step

    @property
    def model(self) -> Any:
        """The user's own module, without DDP or compile wrappers; `None` if unknown, and in a replay."""
        return self._state.model()

    @property
    def gradients_changed(self) -> bool:
        """In `on_gradients`, if they were required: whether the user has changed them since `backward`."""
        return self._state.gradients_changed

    @property
    def scaler(self) -> Any:
        """The GradScaler, if one is in use. Gradients that overflow are then no fault."""
        return self._state.scaler()

    @property
    def time(self) -> float:
        """Seconds since 1970: now or, in a replay or a relay, when the current event happened."""
        return time() if self._state.time is None else self._state.time

    @property
    def native(self) -> Any:
        """The engine or trainer; `None` in a replay or a plain loop."""
        return self._state.native()

    @property
    def live(self) -> bool:
        """False in a replay or a relay, and after the run's end."""
        return self._state.queue is not None

    def log_metrics(self, metrics: Mapping[str, Any], stage: str = "system") -> None:
        """Send summary metrics to all plugins, once the current event has reached them. Thread-safe."""
        if queue := self._state.queue:
            queue.post_metrics(metrics, stage)

    def log_params(self, params: object) -> None:
        """Send params to all plugins, once the current event has reached them. Thread-safe."""
        if queue := self._state.queue:
            queue.post_params(params)

    def stop(self, reason: str = "stop requested", *, requeue: bool = False, save: bool = True) -> None:
        """End training cleanly, after the update in hand. Safe in a thread or a signal handler.

        Args:
            reason: The first one that is given stands.
            requeue: The job is not done, and should be started again. A stop on a signal is always so.
            save: False if the weights are spoiled. The stop then waits for nothing, and nothing is saved.
        """
        state = self._state
        if not self.live:
            return
        is_signalled = hold_if_signalled(state.job_id, str(reason))
        state.stop_saves &= save
        if state.stop_reason is None:
            state.requeue = requeue or is_signalled
            state.stop_reason = str(reason)

    def skip_update(self) -> None:
        """In `on_gradients`: leave the weights and the optimizer's state as they are, on every rank."""
        if self.live:
            if self._state.skip is None:
                raise RuntimeError("an update can be skipped only in on_gradients")
            self._state.skip = True

    def request_checkpoint(self) -> None:
        """Have the framework save after the next update. Safe in a thread or a signal handler."""
        if self.live and self.kind == "fit" and self._state.checkpoint_requested_at is None:
            self._state.checkpoint_requested_at = self._state.finished

    def share(self, topic: str, news: object = None) -> dict[int, Any]:
        """Tell all ranks some small, plain data at their next agreement, in place of any that still waits.

        Returns the latest news on the topic that has come from each rank. Without `news` it only asks.
        """
        if news is not None and self.live:
            self._state.unsent_news[topic] = news
        return dict(self._state.news.get(topic, {}))

    def data_stands_at(self, iteration: int) -> None:
        """For data that finds its own place: its first batch after a resume follows this iteration.

        The batches from there to `iteration` are read again, and dropped.
        """
        if bookmark := self._state.bookmark:
            bookmark.claim(iteration)

    def require(self, need: Need, *, plugin: str) -> None:
        """In `on_run_start`: raise a `ConfigError` that names the fix, unless the run has what is needed.

        That is its `"model"`, all of its `"weights"` on this rank, its optimizers' `"gradients"`, or
        `"averaging"`: the weights, and optimizers that let other weights stand in for a while.
        """
        require(self._state, need, plugin)

    def stats(self) -> dict[str, PluginStats]:
        """Each plugin's calls, failures and time in this run so far; empty in a replay."""
        queue = self._state.queue
        return queue.dispatcher.stats() if queue else dict(self._state.stats)

    def _log_artifact(self, kind: ArtifactKind, name: str, value: Any, stage: str | None) -> None:
        if queue := self._state.queue:
            in_progress = (self._state.stages or [_STAGES[self.kind]])[-1]
            store_artifact(queue, kind, name, value, in_progress if stage is None else stage, self.iteration)

    def __repr__(self) -> str:
        return f"<Run {self.id} kind={self.kind} framework={self.framework} rank={self.rank}>"
