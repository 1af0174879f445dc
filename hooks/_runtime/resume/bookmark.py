"""Keeps one rank's place through a fit, and puts it back after a resume."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Sized
from typing import TYPE_CHECKING, Any, TypeVar

from ..._values.errors import StateError
from ..._values.logging import WarnOnce, get_logger
from ..reading import Reading
from ..saved import RankPart, Standing
from ..state import RunState, weakly

if TYPE_CHECKING:
    from .generators import Snapshot
    from .passes import Pass

T = TypeVar("T")

log = get_logger("trainhooks")


class Bookmark:
    """A rank's place is a dict: its `generators` now and `at_epoch_start`, its `passes` and its `doubts`.

    The modules that do the work are imported by the first fit, to keep `import trainhooks` quick.
    """

    def __init__(
        self,
        state: RunState,
        is_exact: bool,
        note: Callable[[], Any] | None,
        plugin_states: Callable[[], dict[str, Any]],
    ) -> None:
        self.state = state
        self.is_exact = is_exact
        self.is_own_place = True  # false where another rank's has to serve, for the rows alone
        self.has_every_rank = True
        self.restores_generators = False
        self.claimed: int | None = None  # where a stream has said that it stands
        self.batches_to_drop = 0  # from there
        self._note = note
        self._plugin_states = plugin_states
        self._warn_once = WarnOnce(log)
        self._saved: dict[str, Any] = {}  # what a resume has yet to put back
        self._saved_passes: dict[int, Any] = {}
        self._is_unplaced = False  # whether a resume has only the counters to go by
        self._passes: dict[int, Pass[Any]] = {}
        self._at_epoch_start: Snapshot | None = None
        self._is_epoch_prepared = False
        self._frozen: tuple[int, Any, Any] | None = None  # an iteration, and the note and the place there
        self._rates_at_stop: list[Any] | None = None
        self._gathered: tuple[int, list[RankPart]] = (-1, [])
        self._other_loaders: Sized = ()
        self._undo = contextlib.ExitStack()

    def say_inexact(self, reason: str) -> None:
        self._warn_once(f"the resume is not exact: {reason}")

    # Putting a place back

    def begin(self, resumed_from: Standing | None) -> None:
        state = self.state
        state.bookmark = self
        self._watch_updates()
        for opened in self._passes.values():  # a framework may open its data before its run starts
            opened.begins_after = state.finished
        if resumed_from is not None:
            self._take_place(resumed_from)
        if self.is_exact and "torch" in sys.modules:
            from .other_loaders import OtherLoaders

            self._other_loaders = OtherLoaders(self._saved.get("other_loaders", 0))
            self._undo.enter_context(self._other_loaders.watched())

    def _take_place(self, resumed_from: Standing) -> None:
        state = self.state
        self._passes = {}  # the adapter opens them again
        parts = {part.rank: part.place for part in resumed_from.ranks}
        place = parts.get(state.rank) or next(filter(None, parts.values()), None)
        if not self.is_exact or place is None:
            self._is_unplaced = not state.epoch_finished
            if self.is_exact and resumed_from.iteration:
                self.say_inexact("the checkpoint holds no generators, and no place in the data")
            return
        self.is_own_place = state.rank in parts
        self.has_every_rank = len(parts) >= state.world_size
        is_same_job = resumed_from.job is None or resumed_from.job.job_id == state.job_id
        self.restores_generators = is_same_job and state.rank in parts
        state.expects_updates = place["sees_updates"]
        self._saved_passes = {saved["slot"]: saved for saved in place["passes"]}
        if self.restores_generators:
            self._saved = dict(place)
        if place["ranks"] != state.world_size:
            self.say_inexact(f"it was saved on {place['ranks']} ranks, and goes on with {state.world_size}")
        elif not self.has_every_rank:
            self.say_inexact(
                "rank 0 saved alone; call loop.should_stop(sync=True) on all ranks before a save"
            )
        for doubt in place["doubts"] if is_same_job else ():
            self.say_inexact(doubt)
        if not (state.epoch_finished or place["passes"]) and resumed_from.batches_done:
            self.say_inexact("the training data did not come through trainhooks, so it is left alone")

    def prepare_epoch(self, *, is_provisional: bool = False) -> None:
        """The user's code for an epoch's start runs again after a resume, and must draw what it drew."""
        if self._is_epoch_prepared or not self.is_exact or self.state.kind != "fit":
            return
        from .generators import capture, restore

        starts_again = not self.state.epoch_finished and self._saved_passes
        restore(self._saved.get("at_epoch_start" if starts_again else "generators"), {})
        if is_provisional:  # for a fit that has no epoch left
            return
        if not starts_again:
            self._saved = {}
        self._at_epoch_start = capture({})
        self._is_epoch_prepared = True

    def enter_epoch(self) -> None:
        self.prepare_epoch()
        self._is_epoch_prepared = False
        self._frozen = None

    @property
    def is_placing(self) -> bool:
        """Whether this run has yet to finish a batch."""
        return self.state.finished == self.state.run_start

    @property
    def is_putting_back(self) -> bool:
        return bool(self._saved) and self.is_placing

    def put_generators_back(self) -> None:
        """Called by each pass once it has found its place."""
        from .generators import restore

        if self.is_putting_back and self.state.last_epoch_entered:
            restore(self._saved["generators"], {})

    def open(self, data: Iterable[T], slot: int, spans_epochs: bool) -> Pass[T]:
        from .kinds import pass_over

        state = self.state
        previous = self._passes.get(slot)
        saved = self._saved_passes.pop(slot, None)
        opened = pass_over(data, self, spans_epochs)
        if previous is not None:
            self._saved = {}
        elif self._is_unplaced and state.finished == state.run_start > state.epoch_start:
            saved = {
                "kind": None,
                "done": state.finished - state.epoch_start,
                "length": opened.length,
                "is_over": False,
            }
        self._passes[slot] = opened
        opened.start(previous, saved)
        return opened

    def claim(self, iteration: int) -> None:
        behind = self.state.finished - iteration
        if behind and not (self.is_placing and self._passes):
            raise StateError(
                "this stream resumes by reading again, so hand it to loop.iterations or an adapter"
            )
        if not self.is_placing or self.claimed == iteration:
            return
        if self.claimed is not None:
            raise StateError(
                "two streams that feed one step disagree on their place: resume from an epoch's end"
            )
        self.claimed = iteration
        self.batches_to_drop = behind
        for opened in () if behind else self._passes.values():
            opened.give_back_generators()

    # Keeping it

    @property
    def is_in_batch(self) -> bool:
        ahead = self.state.reading.ahead() if self.state.reading.ahead else 0
        return any(
            one.begins_after + one.handed - ahead > self.state.finished for one in self._passes.values()
        )

    def leave_epoch(self) -> None:
        if self.state.epoch_finished:
            self._saved = {}
            self._frozen = None
            for opened in self._passes.values():
                opened.is_over = opened.has_ended or not opened.spans_epochs
                if opened.is_over:
                    opened.release()
        self.freeze()

    def freeze(self) -> None:
        """Training rests here. What draws on the generators from now on is no part of an unbroken run."""
        if self._frozen is None or self._frozen[0] != self.state.finished:
            self._frozen = (self.state.finished, *self._note_and_place())
            self._rates_at_stop = None if self.state.epoch_finished else self._learning_rates()

    def own_part(self) -> RankPart:
        return RankPart(self.state.rank, self._note_and_place()[1], self._plugin_states())

    def keep_parts(self, parts: list[RankPart]) -> None:
        self._gathered = self.state.finished, parts

    def standing(self) -> Standing:
        state = self.state
        if not state.last_epoch_entered and state.standing.ranks:
            return state.standing._replace(step=state.step)
        iteration = state.checkpoint_iteration
        note, place = self._note_and_place()
        gathered = {part.rank: part for part in self._gathered[1] if self._gathered[0] == state.finished}
        earlier = gathered.pop(state.rank, None)
        if place and earlier and gathered and repr(earlier.place["generators"]) != repr(place["generators"]):
            doubt = "ranks drew random numbers since they met; call loop.should_stop(sync=True) to save"
            place = {**place, "doubts": [*place["doubts"], doubt]}
        if place and self._rates_at_stop not in (None, self._learning_rates()) and self._frozen:
            doubt = "a scheduler was stepped after the stop; skip the epoch's rest if loop.should_stop()"
            place = {**place, "doubts": [*place["doubts"], doubt]}
        parts = sorted([RankPart(state.rank, place, self._plugin_states()), *gathered.values()])
        step = None if state.step is None else state.step - (state.counted_update > iteration)
        return Standing(
            iteration,
            state.epoch,
            state.epoch_start,
            state.epoch_finished,
            step,
            state.standing.job,
            note,
            tuple(parts),
        )

    def close(self) -> None:
        """Leave the final standing in the run's state, and let go of the data and the trainer."""
        state = self.state
        with self._undo:
            self._undo.callback(self._let_go)
            if state.bookmark:
                state.standing = self.standing()

    def _let_go(self) -> None:
        self.state.bookmark = None
        self.state.reading = Reading()
        self._note = None
        self._passes = {}

    def _note_and_place(self) -> tuple[Any, Any]:
        state = self.state
        if self._frozen and self._frozen[0] == state.finished:
            return self._frozen[1:]
        note = self._note() if self._note else None
        if not self.is_exact:
            return note, None
        from .generators import capture

        iteration = state.checkpoint_iteration
        doubts = []
        if iteration != state.finished or (self.is_in_batch and not state.epoch_finished):
            doubts.append(
                "it was saved inside a batch or between accumulated batches, and goes on at the update"
            )
        elif state.epoch_finished and state.gradients_pending:
            doubts.append(
                "the epoch's last batches were in no update yet, and a checkpoint holds no gradients"
            )
        passes = [{**one.describe(iteration, doubts), "slot": slot} for slot, one in self._passes.items()]
        return note, {
            "ranks": state.world_size,
            "generators": self._saved["generators"]
            if self.is_putting_back and not self._passes
            else capture({}),
            "at_epoch_start": None if state.epoch_finished else self._at_epoch_start,
            "passes": [*passes, *self._saved_passes.values()],
            "other_loaders": len(self._other_loaders),
            "sees_updates": state.expects_updates,
            "doubts": doubts,
        }

    def _learning_rates(self) -> list[Any]:
        optimizers = self.state.known_optimizers
        return [float(group.get("lr", 0)) for optimizer in optimizers for group in optimizer.param_groups]

    def _watch_updates(self) -> None:
        """A checkpoint stands at an update, also where nobody has named the optimizer."""
        if "torch._dynamo" in sys.modules:  # making an optimizer imports it, and the step may be compiled
            torch = sys.modules["torch"]
            hook = torch.compiler.disable(functools.partial(_note_update, self.state))
            register = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook
            self._undo.enter_context(register(hook))


def _note_update(state: RunState, optimizer: Any, args: object, kwargs: object) -> None:
    is_training = state.queue is not None and state.queue.idle and not state.stages
    if is_training and (optimizer in state.optimizers or not state.named_optimizers):
        state.seen_update = state.in_hand
        state.seen_optimizer = weakly(optimizer)
        state.expects_updates = True
