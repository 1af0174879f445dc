"""Reports one `train()`. It wraps the methods for what no callback hears, such as an epoch's true end."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from trainhooks import Reading
from trainhooks.specs import Status

from .._adapter import Link
from .._patches import Patches
from .._reporter import batches_in
from ._evaluation import TrainerReporter, inputs_in
from ._resume import STATE_FILE, Resumption, load_state


class Training(TrainerReporter):
    def __init__(self, link: Link, trainer: Any) -> None:
        super().__init__(link, trainer, reading=Reading(ahead=lambda: self.untrained, keeps_iterator=True))
        self.untrained = 0  # it fetches all the batches of an update before it trains on the first
        self.is_logging = False  # from the start of training to its closing totals
        self.is_in_batch = False
        self.is_awaiting_log = False
        self.is_epoch_finished: bool | None = None  # once its batches have ended
        self.epoch_arguments: dict[str, Any] = {}  # while an epoch is open, also after running out of memory
        self.batch: tuple[Any, Any] | None = None
        self.steps_before_batch = 0
        self.unlogged_batches = 0
        self.unlogged_loss: Any = 0.0
        self.checkpoint = ""

    def run(
        self, original: Callable[..., Any], /, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.resumption = Resumption(self, resume_from_checkpoint)
        for name, wrapper in {
            "_run_epoch": self.run_epoch,
            "get_batch_samples": self.fetch,
            "training_step": self.training_step,
            "_maybe_log_save_evaluate": self.after_step,
            "_save_checkpoint": self.save_checkpoint,
            "save_model": self.save_model,
            "_load_best_model": self.load_best_model,
            "_finalize_training": self.finalize,
        }.items():
            self.patches.wrap(self.trainer, name, wrapper)
        return original(resume_from_checkpoint, *args, **kwargs)

    def on_train_begin(
        self, args: Any, state: Any, control: Any, train_dataloader: Any, **kwargs: Any
    ) -> None:
        trainer = self.trainer
        accumulation = args.gradient_accumulation_steps
        length = 0
        with contextlib.suppress(TypeError):
            length = len(train_dataloader)
        self.is_in_batch = False
        self.batch = None
        self.loop.run.total_iterations = batches_in(state.max_steps, length, accumulation)[0]
        self.name_parts(trainer.model, [trainer.optimizer], trainer.accelerator.scaler)
        if not self.is_logging:  # else `auto_find_batch_size` tries again
            self.is_logging = True
            done, epochs = batches_in(state.global_step, length, accumulation)
            iteration = None if self.resumption.is_loaded else done
            self.loop.start(iteration=iteration, epoch=epochs, step=state.global_step, params=args.to_dict())
        if args.auto_find_batch_size:
            self.loop.log_params({"found_batch_size": state.train_batch_size})

    def run_epoch(self, original: Callable[..., None], **arguments: Any) -> None:
        """`on_epoch_end` comes before the epoch's evaluation, and a stop is seen only after a batch."""
        state = self.trainer.state
        is_open = self.epoch_arguments.get("epoch") == arguments["epoch"]
        self.epoch_arguments = arguments
        self.is_epoch_finished = None
        is_resumed_at_end = arguments["steps_trained_in_current_epoch"] >= arguments["steps_in_epoch"]
        if state.global_step >= state.max_steps and not is_resumed_at_end:  # it would take one more step
            self.stop()
            return
        if self.settle():
            return
        if not is_open:
            self.loop.start_epoch(arguments["epoch"] + 1)
        if not self.settle():
            with Patches() as patches:
                self.resumption.prepare_data(arguments, patches)
                original(**arguments)
        self.loop.end_epoch(finished=bool(self.is_epoch_finished))
        self.settle()
        self.epoch_arguments = {}

    def fetch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = perf_counter()
        fetched = original(*args, **kwargs)
        self.untrained = len(fetched[0])
        self.loop.report_wait(perf_counter() - began)
        return fetched

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = inputs_in(args, kwargs)
        self.untrained = max(self.untrained - 1, 0)
        self.is_in_batch = True
        self.steps_before_batch = self.trainer.state.global_step
        self.loop.start_batch(inputs)
        loss = original(*args, **kwargs)
        self.unlogged_batches += 1
        self.unlogged_loss = self.unlogged_loss + loss.detach()
        self.loop.report_loss(loss)
        if self.loop.hears("on_batch"):
            self.batch = inputs, loss
        return loss

    def end_iteration(self) -> None:
        self.is_awaiting_log = False
        if self.is_in_batch:
            self.is_in_batch = False
            if batch := self.batch:
                self.batch = None
                self.loop.report_batch(*batch)
            self.loop.end_iteration()

    def catch_up(self) -> None:
        if self.is_in_batch and self.trainer.state.global_step > self.steps_before_batch:
            self.loop.report_step()
            self.end_iteration()

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self.end_iteration()
        self.settle()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.is_in_batch:
            self.loop.report_step()
        self.is_awaiting_log = control.should_log and self.is_in_batch
        if not self.is_awaiting_log:
            self.end_iteration()

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **kwargs: Any) -> None:
        if self.metrics is not None or not self.is_logging:
            super().on_log(args, state, control, logs)
            return
        metrics = {name: value for name, value in logs.items() if name != "epoch"}
        if self.loop.run.scaler and not math.isfinite(metrics.get("grad_norm", 0)):
            del metrics["grad_norm"]  # an overflow, which the scaler deals with
        is_of_one_batch = self.is_in_batch
        if "loss" in logs and (self.is_awaiting_log or not self.is_in_batch):
            # By default the Trainer logs an earlier mean, or 0, in place of a loss that is not finite.
            if not math.isfinite(float(self.unlogged_loss)):
                metrics["loss"] = float(self.unlogged_loss)
            is_of_one_batch &= self.unlogged_batches == 1
            self.unlogged_batches = 0
            self.unlogged_loss = 0.0
        if is_of_one_batch:
            self.loop.log_metrics(metrics, "train", "batch")
        if self.is_awaiting_log:
            self.end_iteration()
        if not is_of_one_batch:
            self.loop.log_metrics(metrics, "train", "summary")

    def after_step(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """It logs, evaluates and saves. On an epoch's last batch, we wait for it to do so for the epoch."""
        original(*args, **kwargs)
        self.end_iteration()
        if self.is_epoch_finished is None and not (self.is_at_last_batch() and self.loop.may_save):
            self.settle()

    def is_at_last_batch(self) -> bool:
        return bool(self.trainer.state.epoch >= self.epoch_arguments["epoch"] + 1)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        has_steps_left = state.global_step < state.max_steps and not self.is_stopping
        if has_steps_left and self.resumption.reentered_at == self.loop.run.iteration:
            control.should_training_stop = False  # it takes an epoch with no batch left for empty data
        self.is_epoch_finished = not control.should_training_stop or (
            self.is_at_last_batch() and state.num_train_epochs <= state.max_steps
        )
        if not self.is_epoch_finished:
            self.loop.hold_place()
            if self.is_stopping:  # the epoch's end comes after the resume
                control.should_log = False
                control.should_evaluate = False

    def note(self) -> Any:
        return self.trainer.control.should_evaluate and self.is_epoch_finished is None

    def stop(self) -> None:
        self.trainer.control.should_training_stop = True

    def save(self) -> None:
        trainer = self.trainer
        trainer._save_checkpoint(self.epoch_arguments["model"], self.epoch_arguments["trial"])
        trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def save_at_stop(self) -> None:
        is_wanted = self.link.settings.get("save_at_stop") or self.trainer.args.save_strategy != "no"
        if is_wanted and not self.checkpoint.endswith(f"-{self.trainer.state.global_step}"):
            self.save()

    def save_checkpoint(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.is_epoch_finished:  # what plugins do in `on_epoch_end` belongs in the epoch's checkpoint
            self.loop.end_epoch(finished=True)
        self.loop.should_stop(sync=True)  # raises a guard's error before a good checkpoint is rotated out
        if self.loop.may_save:
            original(*args, **kwargs)
            self.loop.log_checkpoint(self.checkpoint)

    def save_model(
        self, original: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        with self.saving(on_all_ranks=False):  # the user's own call may come on one rank only
            original(output_dir, *args, **kwargs)
            if os.path.basename(output_dir or "").startswith(f"{PREFIX_CHECKPOINT_DIR}-"):
                self.checkpoint = os.fspath(output_dir)
                if self.trainer.args.should_save:
                    os.makedirs(output_dir, exist_ok=True)  # sharded weights are written later
                    torch.save(self.link.hooks.state_dict(), os.path.join(output_dir, STATE_FILE))

    def load_best_model(self, original: Callable[[], None]) -> None:
        """An average of the weights must go back with them."""
        original()
        state = load_state(self.trainer.state.best_model_checkpoint)
        if state is not None:
            self.link.hooks.load_state_dict(state, model_only=True)

    def finalize(self, original: Callable[..., Any], *args: Any) -> Any:
        self.is_logging = False  # `train()` returns the closing totals
        return original(*args)

    def status(self) -> Status | None:
        state = self.trainer.state
        return (
            "stopped"
            if self.trainer.control.should_training_stop and state.global_step < state.max_steps
            else None
        )
