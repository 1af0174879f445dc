"""How far a run has come, and which part of an epoch it is in."""

from __future__ import annotations

import dataclasses
import enum


@dataclasses.dataclass(slots=True)
class Progress:
    """The counters that a checkpoint holds."""

    iteration: int = 0
    epoch: int = 0
    epoch_start_iteration: int = 0
    epoch_finished: bool = True
    step: int | None = None  # where updates were counted


@dataclasses.dataclass(slots=True)
class Requests:
    """What plugins on this rank have asked for through `run`."""

    skip: bool | None = None  # `None` outside `on_gradients`
    checkpoint_after: int | None = None  # the iteration at which one was requested
    # By topic: the news to share at the next agreement, and each rank's latest.
    untold: dict[str, object] = dataclasses.field(default_factory=dict)
    heard: dict[str, dict[int, object]] = dataclasses.field(default_factory=dict)


class Phase(enum.Enum):
    OUTSIDE = "outside any epoch"
    IN_EPOCH = "in an epoch"
    IN_BATCH = "in the body of a plain loop"
    READ = "past a plain loop's batches"
    VALIDATED = "past a plain loop's batches and their validation"


# Looking up an enum's member costs as much as calling a plugin.
OUTSIDE, IN_EPOCH, IN_BATCH, READ, VALIDATED = Phase


@dataclasses.dataclass(slots=True)
class Counters:
    """One run's counters. `iteration`, `epoch`, `step` and `time` are what `run` shows.

    `iteration` is one ahead of `progress` from a batch's metrics to its end.
    """

    iteration: int = 0
    epoch: int = 0
    step: int | None = None  # `None` where updates are not counted
    time: float | None = None  # of the event in hand, in a replay
    progress: Progress = dataclasses.field(default_factory=Progress)
    phase: Phase = OUTSIDE
    last_epoch_entered: int = 0
    batches_at_entry: int = 0  # of that epoch, done before a resume
    updated_at: int = 0  # the iteration to which the last counted update belongs
    stages: list[str] = dataclasses.field(default_factory=list)  # of the open evaluations

    @property
    def next_epoch(self) -> int:
        entered_halfway = not (self.progress.epoch_finished or self.last_epoch_entered)
        return self.progress.epoch + (not entered_halfway)

    @property
    def last_update(self) -> int:
        """The iteration of the last update. Where those are not counted, each batch is taken for one."""
        return self.progress.iteration + (self.phase is IN_BATCH) if self.step is None else self.updated_at

    def count_step(self) -> int:
        """Note an update, and return its iteration. Several updates in one iteration are one step."""
        # What is left of an uneven accumulation is stepped after the last batch, and belongs to that.
        iteration = self.progress.iteration + (self.phase is IN_EPOCH or self.phase is IN_BATCH)
        if iteration > self.updated_at and self.step is not None:
            self.step, self.updated_at = self.step + 1, iteration
        return iteration

    def settle_steps(self) -> None:
        """Bring `progress` up to date, less the update of a batch that has not finished."""
        if self.step is not None:
            self.progress.step = self.step - (self.updated_at > self.progress.iteration)

    def begin(self, progress: Progress) -> None:
        self.progress, self.iteration, self.epoch = progress, progress.iteration, progress.epoch
        self.step, self.updated_at = progress.step, progress.iteration

    def enter_epoch(self, epoch: int | None) -> None:
        progress = self.progress
        # A framework may start over in mid-run, but a chart's axis must not.
        epoch = self.next_epoch if epoch is None else max(epoch, self.last_epoch_entered + 1)
        if epoch != progress.epoch:
            progress.epoch_start_iteration = progress.iteration
        self.batches_at_entry = progress.iteration - progress.epoch_start_iteration
        self.epoch = self.last_epoch_entered = progress.epoch = epoch
        progress.epoch_finished, self.phase = False, IN_EPOCH

    def leave_epoch(self, *, finished: bool) -> None:
        self.progress.epoch_finished |= finished
        self.iteration, self.phase = self.progress.iteration, OUTSIDE
