"""Sets an engine to where the hooks' checkpoint stands. Ignite itself knows only a count of iterations."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events

from trainhooks import Hooks

from .._patches import Patches
from . import _internals as internals


def load_engine(link: object, engine: Any, original: Callable[[Any], None], state_dict: Any) -> None:
    """Ignite refuses its own checkpoint from the first epoch of data without a length."""
    is_unsized = isinstance(state_dict, Mapping) and state_dict.get("epoch_length", 0) is None
    if is_unsized and state_dict.get("iteration"):
        original({**state_dict, "iteration": 0})
        engine.state.iteration = state_dict["iteration"]
    else:
        original(state_dict)


class Resumption:
    def __init__(self, training: Any) -> None:
        self._training = training
        self._engine = training.trainer
        self.handlers_entered = 0  # of EPOCH_COMPLETED, in the epoch in hand
        self._point: Any = None  # while the resumed epoch is still to be entered
        self._until_started = training.patches.enter_context(Patches())
        self._schedules = Patches()

    def _matching_point(self) -> Any:
        """The hooks' checkpoint, if the engine was loaded from the same one."""
        point = self._training.loop.resume_point
        return point if point and point.note and point.note[0] == self._engine.state.iteration else None

    def keep_from_starting_over(self) -> None:
        """Ignite takes a checkpoint from the very last batch for a finished job's."""
        point = self._matching_point()
        if point and not point.epoch_finished:
            self._until_started.set(self._engine, "_is_done", lambda state: False)

    def set_counters(self) -> None:
        self._until_started.close()
        point = self._matching_point()
        if point:
            self._engine.state.iteration = point.iteration
            self._engine.state.epoch = point.epoch - (not point.epoch_finished)
            self._engine._init_iter = 0 if point.epoch_finished else point.batches_done
            self._point = None if point.epoch_finished else point

    def count_epoch_handlers(self) -> None:
        """A checkpoint may be saved by any of them, and a resume must run just the later ones."""
        mark = functools.partial(setattr, self, "handlers_entered")
        internals.mark_handlers(self._engine, Events.EPOCH_COMPLETED, mark, self._training.patches)

    def finish_epoch(self) -> None:
        """Ignite would go on with the next epoch, and so lose this one's scheduler step and validation."""
        engine = self._engine
        point = self._point
        if point and (point.note[1] or point.batches_done == engine.state.epoch_length):
            self._point = None
            engine.state.epoch = point.epoch
            engine._init_iter = 0
            self._training.loop.start_epoch(point.epoch)
            engine._setup_dataloader_iter()
            for fire in internals.handlers_after(engine, Events.EPOCH_COMPLETED, point.note[1]):
                self._training.call_without_batches(fire)

    def before_epoch(self) -> None:
        """A resumed epoch gets EPOCH_STARTED again. What that does to a schedule is in the checkpoint."""
        self.handlers_entered = 0
        self._training.loop.prepare_epoch()
        saved = [
            one.to_save.values()
            for one in internals.checkpoints_of(self._engine, self._training.link.settings)
        ]
        for part in {id(part): part for parts in saved for part in parts}.values() if self._point else ():
            if isinstance(part, torch.optim.Optimizer):
                for group in part.param_groups:
                    rates = {name: copy.copy(value) for name, value in group.items() if name != "params"}
                    self._schedules.callback(group.update, rates)
            elif not isinstance(part, torch.nn.Module | Engine | Hooks):
                self._schedules.callback(part.load_state_dict, copy.deepcopy(part.state_dict()))
        self._point = None

    def after_epoch_handlers(self) -> None:
        self._schedules.close()
