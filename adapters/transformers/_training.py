"""Reports one `train()`."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from .._parts import batches_in, name_found_parts
from ._link import Link

STATE_FILE = "trainhooks.pt"


def load_state(checkpoint: Any) -> Any:
    """The hooks' state in a checkpoint's folder, if it has one."""
    exists = checkpoint and os.path.isfile(path := os.path.join(checkpoint, STATE_FILE))
    return torch.load(path, weights_only=True) if exists else None


class Training(TrainerCallback):  # type: ignore[misc]
    """One `train()`. It is the last callback, so it sees what the others have decided."""

    def __init__(self, link: Link, trainer: Any) -> None:
        self.link = link
        self.trainer = trainer
        self.loop = link.loop(trainer, "fit", self.catch_up)
        self.started = self.restored = self.sized = self.in_batch = self.awaiting_log = False
        self.epoch_is_over = self.save_requested = False
        self.open_epoch: int | None = None
        self.batch: tuple[Any, Any] | None = None
        self.undo = contextlib.ExitStack()
        self.unlogged_batches = self.steps_before_batch = 0
        self.unlogged_loss: Any = 0.0
        self.checkpoint = ""

    def restore(self, checkpoint: Any) -> None:
        output_dir = self.trainer.args.output_dir
        if checkpoint is True:
            checkpoint = get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None
        if (state := load_state(checkpoint)) is not None:
            self.link.hooks.load_state_dict(state)
            self.restored = True

    def obey(self) -> bool:
        if stop := self.loop.should_stop():
            self.trainer.control.should_training_stop = True
        return stop

    def on_train_begin(
        self, args: Any, state: Any, control: Any, train_dataloader: Any, **kwargs: Any
    ) -> None:
        trainer, accumulation, batches = self.trainer, args.gradient_accumulation_steps, 0
        with contextlib.suppress(TypeError):
            batches = len(train_dataloader)
        self.sized, self.in_batch, self.batch = bool(batches), False, None
        self.loop.run.total_iterations = batches_in(state.max_steps, batches, accumulation)[0]
        name_found_parts(self.loop, trainer.model, [trainer.optimizer], trainer.accelerator.scaler)
        if not self.started:  # else `auto_find_batch_size` tries again
            self.started = True
            if self.loop.hears("on_gradients"):
                self.announce_after_unscaling()
            done, epochs = batches_in(state.global_step, batches, accumulation)
            iteration = None if self.restored else done
            self.loop.start(iteration=iteration, epoch=epochs, step=state.global_step, params=args.to_dict())
        if args.auto_find_batch_size:
            self.loop.log_params({"found_batch_size": state.train_batch_size})

    def announce_after_unscaling(self) -> None:
        """No callback comes before the clipping, which begins with this call."""
        accelerator = self.trainer.accelerator
        unscale = accelerator.unscale_gradients

        def unscale_and_announce(*args: Any, **kwargs: Any) -> None:
            unscale(*args, **kwargs)
            if accelerator.sync_gradients:
                self.loop.gradients_ready()

        accelerator.unscale_gradients = unscale_and_announce
        self.undo.callback(delattr, accelerator, "unscale_gradients")

    def start_epoch(self, index: int) -> bool:
        """Whether the epoch should run: the Trainer looks at its stop flag only after a batch."""
        self.epoch_is_over = False
        if not self.obey() and index != self.open_epoch:  # it is still open after running out of memory
            # On data of unknown length, the Trainer's count starts over on a resume.
            self.loop.start_epoch(index + 1 if self.sized else None)
            self.open_epoch = index
        return not self.obey()

    def end_epoch(self) -> None:
        self.open_epoch = None
        self.loop.end_epoch()

    def stepped(self, inputs: Any, loss: Any) -> None:
        self.unlogged_batches += 1
        self.unlogged_loss = self.unlogged_loss + loss.detach()
        self.loop.report_loss(loss)
        if self.loop.hears("on_batch"):
            self.batch = inputs, loss

    def end_iteration(self) -> None:
        self.awaiting_log = False
        if self.in_batch:
            self.in_batch = False
            if batch := self.batch:
                self.batch = None
                self.loop.report_batch(*batch)
            self.loop.end_iteration()

    def catch_up(self) -> None:
        if self.in_batch and self.trainer.state.global_step > self.steps_before_batch:
            self.loop.report_step()
            self.end_iteration()

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self.end_iteration()
        if not self.link.save_at_stop:  # a checkpoint holds no gradients, so wait for the optimizer's step
            self.obey()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.in_batch:
            self.loop.report_step()
        self.save_requested |= self.loop.should_save()
        control.should_save |= self.save_requested
        self.awaiting_log = control.should_log and self.in_batch
        if not self.awaiting_log:
            self.end_iteration()
            self.obey()

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **kwargs: Any) -> None:
        if self.link.evaluation or "total_flos" in logs or not self.started:
            return  # `evaluate` reports the one, and `train()` returns the closing totals
        metrics = {name: value for name, value in logs.items() if name != "epoch"}
        if self.loop.run.scaler and not math.isfinite(metrics.get("grad_norm", 0)):
            del metrics["grad_norm"]  # an overflow, which the scaler deals with
        of_one_batch = self.in_batch
        if "loss" in logs and (self.awaiting_log or not self.in_batch):
            # By default the Trainer logs an earlier mean, or 0, in place of a loss that is not finite.
            if not math.isfinite(true_sum := float(self.unlogged_loss)):
                metrics["loss"] = true_sum
            of_one_batch &= self.unlogged_batches == 1
            self.unlogged_batches, self.unlogged_loss = 0, 0.0
        if of_one_batch:
            self.loop.log_metrics(metrics, "train", "batch")
        if self.awaiting_log:
            self.end_iteration()
        if not of_one_batch:
            self.loop.log_metrics(metrics, "train", "summary")
        if "loss" in logs and not self.in_batch:  # the Trainer's own call, which all ranks make
            self.obey()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.epoch_is_over = True

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self.save_requested = False
        self.loop.log_checkpoint(self.checkpoint)
        self.obey()
