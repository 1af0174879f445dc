"""All that one run knows. `Run` shows it to plugins, and `Loop` changes it."""

from __future__ import annotations

import dataclasses
import enum
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..specs import Kind
from .reading import Reading
from .saved import Standing

if TYPE_CHECKING:
    from .dispatch import PluginStats
    from .queue import EventQueue


class Phase(enum.Enum):
    OUTSIDE = "outside any epoch"
    IN_EPOCH = "in an epoch"
    IN_BATCH = "in the body of a plain loop"
    READ = "past a plain loop's batches"
    VALIDATED = "past a plain loop's batches and their validation"


# Looking up an enum's member costs as much as calling a plugin.
OUTSIDE, IN_EPOCH, IN_BATCH, READ, VALIDATED = Phase


def nothing() -> Any:
    return None


def weakly(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


@dataclasses.dataclass(slots=True, eq=False)
class RunState:
    """A replay fills in the first two groups. The rest is only of use while training runs."""

    # Which run this is
    id: str = ""
    kind: Kind = "fit"
    framework: str = "loop"
    rank: int = 0
    world_size: int = 1
    resumed: bool = False
    job_id: str = ""
    parent_id: str | None = None
    name: str | None = None

    # What plugins see of its progress
    iteration: int = 0  # one ahead of `finished` from a batch's metrics to its end
    epoch: int = 0
    step: int | None = None  # `None` where updates are not counted
    total_iterations: int | None = None
    time: float | None = None  # of the event in hand, in a replay
    stop_reason: str | None = None
    requeue: bool = False
    has_scores: bool = False

    # Where it stands. Each of these numbers is a count of iterations.
    finished: int = 0
    run_start: int = 0
    epoch_start: int = 0
    counted_update: int = 0  # the last one that `step` includes
    seen_update: int = 0  # the last one in which an optimizer's step returned
    expects_updates: bool = False  # whether this job has been seen to make any
    epoch_finished: bool = True
    phase: Phase = OUTSIDE
    last_epoch_entered: int = 0  # by this run
    stages: list[str] = dataclasses.field(default_factory=list)  # of the open evaluations

    # What plugins have asked for, and what the ranks have agreed on
    skip: bool | None = None  # `None` outside `on_gradients`
    gradients_required: bool = False
    gradients_changed: bool = False
    checkpoint_requested_at: int | None = None
    checkpoint_agreed_at: int | None = None
    stop_saves: bool = True  # false if the weights are not worth keeping
    stop_agreed: bool = False
    stop_after: int | None = None  # the iteration that a stop must pass, for a requested checkpoint's sake
    stopping: bool = False
    shared: bool = False  # whether requests wait for the other ranks
    agreement_due: bool = False
    unsent_news: dict[str, object] = dataclasses.field(default_factory=dict)
    news: dict[str, dict[int, object]] = dataclasses.field(default_factory=dict)  # by topic and rank

    # What it started from and, once it has ended, what it leaves to the next run
    standing: Standing = dataclasses.field(default_factory=Standing)
    loaded: bool = False  # `standing` is from a checkpoint, and no training has gone on from it
    stats: dict[str, PluginStats] = dataclasses.field(default_factory=dict)

    # Held weakly, so that a plugin which keeps the run does not keep the trainer and its model
    native: Callable[[], Any] = nothing
    model: Callable[[], Any] = nothing
    scaler: Callable[[], Any] = nothing
    named_optimizers: tuple[Callable[[], Any], ...] = ()
    seen_optimizer: Callable[[], Any] = nothing
    is_schedule_free: bool = False

    # Dropped at the run's end
    queue: EventQueue | None = None
    bookmark: Any = None  # the `Bookmark` of a fit in progress, which reads this state
    reading: Reading = dataclasses.field(default_factory=Reading)

    @property
    def optimizers(self) -> tuple[Any, ...]:
        return tuple(filter(None, (held() for held in self.named_optimizers)))

    @property
    def known_optimizers(self) -> tuple[Any, ...]:
        return self.optimizers or tuple(filter(None, [self.seen_optimizer()]))

    @property
    def next_epoch(self) -> int:
        is_entered_halfway = not (self.epoch_finished or self.last_epoch_entered)
        return self.epoch + (not is_entered_halfway)

    @property
    def in_hand(self) -> int:
        """The iteration to which an update belongs. One after an epoch's last batch belongs to that."""
        return self.finished + (self.phase is IN_EPOCH or self.phase is IN_BATCH)

    @property
    def last_update(self) -> int:
        """The iteration of the last update. Where none can be seen, each batch is taken for one."""
        if self.step is None and not self.expects_updates:
            return self.finished + (self.phase is IN_BATCH)
        return max(self.counted_update, self.seen_update)

    @property
    def at_update(self) -> bool:
        """Whether the weights have taken in every batch so far."""
        return self.last_update >= self.finished + (self.phase is IN_BATCH)

    @property
    def gradients_pending(self) -> bool:
        if self.at_update:
            return False
        optimizers = self.known_optimizers
        groups = (group for optimizer in optimizers for group in optimizer.param_groups)
        # With no optimizer to look at, the framework's count of steps is all that is known.
        return not optimizers or any(one.grad is not None for group in groups for one in group["params"])

    @property
    def checkpoint_iteration(self) -> int:
        if self.bookmark is None:
            return self.standing.iteration
        if self.epoch_finished:
            return self.finished
        if self.seen_update > self.finished and self.bookmark.is_in_batch:
            return self.seen_update
        if self.last_update > self.run_start or self.gradients_pending:
            return min(max(self.last_update, self.epoch_start), self.finished)
        return self.finished

    def count_step(self) -> int:
        """Note an update, and return its iteration. Several updates in one iteration are one step."""
        iteration = self.in_hand
        if iteration > self.counted_update and self.step is not None:
            self.step += 1
            self.counted_update = iteration
        return iteration

    def take_up(self, standing: Standing) -> None:
        self.standing = standing
        for name in ("iteration", "finished", "run_start", "counted_update", "seen_update"):
            setattr(self, name, standing.iteration)
        self.epoch = standing.epoch
        self.epoch_start = standing.epoch_start_iteration
        self.epoch_finished = standing.epoch_finished
        self.step = standing.step

    def enter_epoch(self, epoch: int | None) -> None:
        # A framework may start over in mid-run, but a chart's axis must not.
        epoch = self.next_epoch if epoch is None else max(epoch, self.last_epoch_entered + 1)
        if epoch != self.epoch:
            self.epoch_start = self.finished
        self.epoch = epoch
        self.last_epoch_entered = epoch
        self.epoch_finished = False
        self.phase = IN_EPOCH

    def leave_epoch(self, *, finished: bool) -> None:
        self.epoch_finished |= finished
        self.iteration = self.finished
        self.phase = OUTSIDE
        if finished:  # an update after the last batch belongs to that batch
            self.counted_update = min(self.counted_update, self.finished)
            self.seen_update = min(self.seen_update, self.finished)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is not live."""
        names = [field.name for field in dataclasses.fields(self)]
        return RunState, tuple(getattr(self, name) for name in names[: names.index("native")])
