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


class Phase(enum.Enum):
    OUTSIDE = "outside any epoch"
    IN_EPOCH = "in an epoch"
    IN_BATCH = "in the body of a plain loop"
    VALIDATED = "past a plain loop's batches and their validation"


# Looking up an enum's member costs as much as calling a plugin.
OUTSIDE, IN_EPOCH, IN_BATCH, VALIDATED = Phase


@dataclasses.dataclass(slots=True)
class Counters:
    """One run's counters. `iteration`, `epoch` and `time` are what `run` shows.

    `iteration` is one ahead of `progress` from a batch's metrics to its end.
    """

    iteration: int = 0
    epoch: int = 0
    time: float | None = None  # of the event in hand, in a replay
    progress: Progress = dataclasses.field(default_factory=Progress)
    phase: Phase = OUTSIDE
    last_epoch_entered: int = 0
    batches_at_entry: int = 0  # of that epoch, done before a resume

    @property
    def next_epoch(self) -> int:
        entered_halfway = not (self.progress.epoch_finished or self.last_epoch_entered)
        return self.progress.epoch + (not entered_halfway)

    def begin(self, progress: Progress) -> None:
        self.progress, self.iteration, self.epoch = progress, progress.iteration, progress.epoch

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
