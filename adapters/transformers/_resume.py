"""Sets the Trainer to where the hooks' checkpoint stands. It would count from its steps alone."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers.trainer as trainer_module
from transformers.trainer_utils import get_last_checkpoint

from .._patches import Patches
from .._reporter import StandIn
from ._streams import is_stream

STATE_FILE = "trainhooks.pt"


def load_state(checkpoint: Any) -> Any:
    """The hooks' state in a checkpoint's folder, if it has one."""
    path = os.path.join(checkpoint or "", STATE_FILE)
    return torch.load(path, weights_only=True) if checkpoint and os.path.isfile(path) else None


class _Unskipped:
    resumes_itself = True

    def __init__(self, data: Any) -> None:
        self._data = data

    def __iter__(self) -> Any:
        return iter(self._data)


class Resumption:
    def __init__(self, training: Any, checkpoint: Any) -> None:
        self._training = training
        trainer = training.trainer
        self._arguments = trainer.args
        if checkpoint is True:
            folder = trainer.args.output_dir
            checkpoint = get_last_checkpoint(folder) if os.path.isdir(folder) else None
        state = load_state(checkpoint)
        self.is_loaded = state is not None
        if self.is_loaded:
            training.link.hooks.load_state_dict(state)
        self._point = training.loop.resume_point if self.is_loaded else None
        self.reentered_at: int | None = None  # the iteration at which the epoch in hand was resumed
        training.patches.wrap(trainer, "_init_training_state", self._find_epoch)
        training.patches.wrap(trainer, "_load_rng_state", self._load_generators)

    def _find_epoch(
        self, original: Callable[..., Any], max_steps: int, steps: int, epochs: int, *args: Any
    ) -> Any:
        """The epochs that are done, and the batches of the next."""
        counted = original(max_steps, steps, epochs, *args)
        point = self._point
        if point is None:
            return counted
        skips = not self._arguments.ignore_data_skip
        if epochs == sys.maxsize:  # the data has no length
            return (point.epoch, 0) if point.epoch_finished else (point.epoch - 1, point.batches_done * skips)
        if skips and counted == (point.epoch, 0) and not point.epoch_finished:  # its evaluation is to come
            return point.epoch - 1, steps * self._arguments.gradient_accumulation_steps
        return counted

    def _load_generators(self, original: Callable[[Any], None], checkpoint: Any) -> None:
        """The Trainer would put them back after it has loaded the first batches."""
        if not self._training.loop.restores_generators:
            original(checkpoint)

    def prepare_data(self, arguments: dict[str, Any], patches: Patches) -> None:
        """Change the arguments of `_run_epoch`, so that its data comes through the loop."""
        training = self._training
        data = arguments["train_dataloader"]
        point, self._point = self._point, None
        self.reentered_at = point.iteration if point and not point.epoch_finished else None
        if self._arguments.ignore_data_skip and not is_stream(data):
            # A stream inside it can still have batches dropped.
            arguments["train_dataloader"] = StandIn(data, lambda: training.loop.open(_Unskipped(data)))
            return
        arguments["train_dataloader"] = training.data(data)
        opened = None
        if point and not point.epoch_finished:
            opened = training.loop.open(data)
            if opened.is_left_alone and not is_stream(data):
                opened = None
        if opened is not None:
            arguments["train_dataloader"] = StandIn(data, lambda: opened)
            self._count_done(arguments, opened)

        def skip(original: Callable[..., Any], stand_in: Any, count: int) -> Any:
            is_placed = opened is not None or is_stream(data)
            return stand_in if is_placed else training.data(original(data, count))

        # Only the newest versions skip through a method that a subclass could replace.
        patches.wrap(trainer_module, "skip_first_batches", skip)
        if point and point.note:  # it was saved between a step and that step's evaluation
            training.trainer._evaluate(arguments["trial"], arguments["ignore_keys_for_eval"])

    def _count_done(self, arguments: dict[str, Any], opened: Any) -> None:
        """The Trainer ends a resumed epoch by its own count, which another size of batches upsets."""
        skipped = arguments["steps_trained_in_current_epoch"]
        length = arguments["steps_in_epoch"]
        if opened.length is None:
            return
        if opened.is_left_alone:
            is_as_counted = (
                arguments["epoch"] * length + min(skipped, length) == self._training.loop.run.iteration
            )
            done = skipped if is_as_counted else 0
        else:
            done = length - opened.batches_left
        if done < min(skipped, length):
            arguments["steps_trained_in_current_epoch"] = (
                done - done % self._arguments.gradient_accumulation_steps
            )
