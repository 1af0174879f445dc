"""Reports one `fit`, `validate` or `test`, from Lightning's setup to its teardown."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import weakref
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from trainhooks import Evaluation, Hooks, Loop

from .._checks import check_same_hooks
from .._parts import batches_in, name_found_parts
from . import _internals as internals
from ._reading import reading_of

# `ckpt_path="last"` takes the newest file whose name starts like this.
_REQUESTED = "last-requested.ckpt"


@dataclasses.dataclass
class Mailbox:
    """What a logger was given while there was no run to hear it."""

    sets_pace: bool
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    calls: list[tuple[str, tuple[Any, ...]]] = dataclasses.field(default_factory=list)

    def empty_into(self, loop: Loop) -> None:
        while self.calls:
            method, arguments = self.calls.pop(0)
            getattr(loop, method)(*arguments)


@dataclasses.dataclass
class Settings:
    """What one trainer is attached with."""

    hooks: Hooks
    save_at_stop: str | os.PathLike[str] | None = None
    checkpoint: str | os.PathLike[str] | None = None
    recipe: object = None  # the list and the options from which `hooks` was built
    mailbox: Mailbox | None = None  # a logger's

    def join(self, other: Settings) -> None:
        """Take in a second attach to the same trainer."""
        if self.recipe is None or self.recipe != other.recipe:
            check_same_hooks(self.hooks, other.hooks)
        other.hooks = self.hooks
        for name in ("save_at_stop", "checkpoint", "mailbox"):
            setattr(self, name, getattr(other, name) or getattr(self, name))


running: weakref.WeakSet[TrainerRun] = weakref.WeakSet()


class TrainerRun:
    def __init__(self, callback: Any, settings: Settings, trainer: Any, kind: Any) -> None:
        self.callback, self.settings = callback, settings
        self.trainer = trainer
        self.kind = kind
        self.loop: Loop | None = None
        self.progress = internals.batch_progress(trainer)
        self.processed_before_step: int | None = None
        self.loss: Any = None
        self.batch: Any = None
        self.output: Any = None
        self.steps_before_batch, self.fetch_began = 0, 0.0
        self.evaluation: Evaluation | None = None
        self.evaluating = contextlib.ExitStack()
        self.stopping = self.epoch_unreported = self.save_requested = self.has_loss = self.batches_heard = (
            False
        )
        self.save_at_stop = settings.save_at_stop
        self.undo: list[Callable[[], None]] = [
            internals.intercept(trainer, self),
            lambda: running.discard(self),
        ]
        running.add(self)

    def __getstate__(self) -> dict[str, Any]:
        # A data loader's spawned worker may be sent the whole trainer.
        return {"loop": None, "undo": []}

    def new_loop(self) -> Loop:
        trainer = self.trainer
        return self.settings.hooks.loop(
            self.kind,
            framework="lightning",
            native=trainer,
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            catch_up=self.catch_up,
            reading=reading_of(trainer),
        )

    def start(self) -> None:
        if self.loop is None:
            self.mailbox = self.settings.mailbox or Mailbox(sets_pace=False)
            self.logged = internals.LoggedValues(self.trainer, for_loggers=bool(self.settings.mailbox))
            self.loop = self.new_loop()
            self.progress = internals.batch_progress(self.trainer)
            self.batches_heard, is_fit = self.loop.hears("on_batch"), self.kind == "fit"
            self.describe(self.loop)
            if is_fit and self.loop.hears("on_data_wait"):
                self.undo.append(internals.before_each_fetch(self.trainer, self.fetching))
            if is_fit and self.loop.hears("on_gradients") and not self.loop.run.scaler:
                self.undo.append(internals.before_each_clip(self.trainer, self.gradients_ready))
            self.loop.start(
                iteration=self.progress.processed if is_fit else None,
                step=self.trainer.global_step if is_fit else None,
                epoch=self.trainer.current_epoch,
                params=internals.hyperparameters(self.trainer) | self.mailbox.params,
            )
            self.mailbox.params.clear()
            self.mailbox.empty_into(self.loop)
            self.obey(self.loop, between_epochs=True)

    def describe(self, loop: Loop) -> None:
        """Again at each epoch, since a callback may replace the optimizers, and the data may be reloaded."""
        trainer = self.trainer
        if loop.run.model is None or list(loop.run.optimizers) != list(trainer.optimizers):
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            name_found_parts(loop, trainer.lightning_module, trainer.optimizers, scaler)
        if self.kind == "fit":
            loop.run.total_iterations = _planned_batches(trainer)

    def finish(self, error: BaseException | None) -> None:
        stopped = self.kind == "fit" and self.trainer.should_stop
        self.loss = self.batch = self.output = None
        while self.undo:
            self.undo.pop()()
        if error is not None:
            (self.loop or self.new_loop()).end(error=error)
        elif self.loop:
            self.loop.end("stopped" if stopped else None)

    def listening(self) -> Loop | None:
        """The Tuner runs its trials with the callbacks taken out."""
        return self.loop if self.loop and self.callback in self.trainer.callbacks else None

    def obey(self, loop: Loop, *, between_epochs: bool = False) -> None:
        if self.kind != "fit":
            return
        # From a checkpoint just after an epoch's last batch, Lightning would run one batch too many.
        may_save = between_epochs or not self.trainer.is_last_batch
        if self.save_requested and may_save:
            self.save_requested = False
            self.trainer.save_checkpoint(self.settings.checkpoint or _default_checkpoint(self.trainer))
        if not loop.should_stop():
            return
        if self.save_at_stop and not between_epochs and internals.is_accumulating(self.trainer):
            return  # a checkpoint holds no gradients, so wait for the optimizer's step
        if not self.stopping:
            self.stopping = self.trainer.should_stop = True
            self.undo.append(internals.lift_minimums(self.trainer))
        if self.save_at_stop and may_save:
            path, self.save_at_stop = self.save_at_stop, None
            self.trainer.save_checkpoint(path)

    def catch_up(self) -> None:
        if self.kind == "fit" and (loop := self.listening()):
            self.report_batch(loop)
            if self.trainer.training:
                loop.log_metrics(self.logged.of_training(on_step=False), "train", "summary")

    def report_batch(self, loop: Loop) -> bool:
        """Report the batch whose step has run, if that is still to do."""
        if self.processed_before_step is None or self.progress.processed == self.processed_before_step:
            return False
        loss, self.loss, self.processed_before_step = self.loss, None, None
        metrics = self.logged.of_training(on_step=True)
        # As a logger, it gives what Lightning's loggers get, and adds a loss only where none is logged.
        as_logger = self.mailbox.sets_pace
        is_due = not as_logger or internals.loggers_are_due(self.trainer)
        if loss is not None and is_due and not (as_logger and any("loss" in name for name in metrics)):
            metrics["loss"] = loss
        elif loss is not None:
            loop.report_loss(loss)
        if metrics and is_due:
            loop.log_metrics(metrics, "train", "batch")
        if self.trainer.global_step > self.steps_before_batch:
            loop.report_step()
        if self.batches_heard:
            batch, output, self.batch, self.output = self.batch, self.output, None, None
            loop.report_batch(batch, output)
        loop.end_iteration()
        return True

    def fetching(self) -> None:
        self.fetch_began = perf_counter()

    def start_batch(self, batch: Any) -> None:
        if loop := self.listening():
            self.steps_before_batch = self.trainer.global_step
            if self.batches_heard:
                self.batch = batch
            if self.fetch_began:
                loop.report_wait(perf_counter() - self.fetch_began)

    def gradients_ready(self, optimizer: Any) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)
        if (loop := self.listening()) and self.has_loss and optimizer in loop.run.optimizers:
            loop.gradients_ready(optimizer)

    def start_evaluation(self) -> None:
        if self.kind != "fit":
            self.start()
        if loop := self.listening():
            self.evaluation = self.evaluating.enter_context(loop.evaluation(self.evaluation_stage))

    @property
    def evaluation_stage(self) -> str:
        return "test" if self.kind == "test" else "val"

    def end_evaluation_batch(self, batch: Any, output: Any) -> None:
        if (loop := self.listening()) and self.evaluation:
            if metrics := self.logged.of_evaluation(on_step=True):
                loop.log_metrics(metrics, self.evaluation_stage, "summary")
            self.evaluation.report_batch(batch, output)

    def end_evaluation(self) -> None:
        if loop := self.listening():
            with self.evaluating:
                for on_step in (True, False):
                    loop.log_metrics(
                        self.logged.of_evaluation(on_step=on_step), self.evaluation_stage, "summary"
                    )
            self.obey(loop)

    # `internals.Listener`

    def run_stage(self, original: Callable[[], Any]) -> Any:
        try:
            return original()
        except BaseException as error:
            if not internals.is_tuner_exit(error):
                self.callback._finish(error)
            raise

    def start_epoch(self, original: Callable[[], None]) -> None:
        if loop := self.listening():
            self.epoch_unreported = internals.closes_a_finished_epoch(self.trainer)
            self.describe(loop)
            if not self.epoch_unreported:
                loop.start_epoch(self.trainer.current_epoch + 1)
                self.obey(loop, between_epochs=True)
        original()

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (loop := self.listening()) and self.epoch_unreported:  # it had a batch left after all
            self.epoch_unreported = False
            loop.start_epoch(self.trainer.current_epoch + 1)
        self.has_loss = True  # under manual optimization, the updates happen inside the step
        output = original(*args, **kwargs)
        # Without a loss, a GradScaler must not be asked to unscale.
        self.has_loss = output is not None
        if loop:
            if self.batches_heard:
                self.output = output
            self.processed_before_step = self.progress.processed
            if loop.wants_batch_metrics:
                loss = output.get("loss") if isinstance(output, Mapping) else output
                self.loss = loss.detach() if loss is not None and hasattr(loss, "detach") else loss
        return output

    def end_batch(self, original: Callable[[], None]) -> None:
        original()
        if loop := self.listening():
            if not self.report_batch(loop):  # a checkpoint came first
                late = self.logged.of_training(on_step=True)
                if not self.mailbox.sets_pace or internals.loggers_are_due(self.trainer):
                    loop.log_metrics(late, "train", "summary")
            self.save_requested |= loop.should_save()
            self.obey(loop)

    def end_epoch(self, original: Callable[..., None], *args: Any) -> None:
        if loop := self.listening():
            self.logged.reduce_epoch()
            if not self.epoch_unreported:
                self.catch_up()
            loop.end_epoch()
            self.obey(loop, between_epochs=True)
        original(*args)

    def save_checkpoint(
        self, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        loop = None if internals.is_tuner_checkpoint(filepath) else self.listening()
        if loop:
            loop.should_stop(sync=True)  # raises a guard's error before a good checkpoint is replaced
        original(filepath, *args, **kwargs)
        if loop:
            loop.log_checkpoint(filepath, written=internals.background_save(self.trainer))
            self.obey(loop)


def _planned_batches(trainer: Any) -> int | None:
    length = trainer.num_training_batches if math.isfinite(trainer.num_training_batches) else None
    limits = [length * trainer.max_epochs] if length and (trainer.max_epochs or 0) > 0 else []
    if trainer.max_steps > 0:
        if not trainer.lightning_module.automatic_optimization:
            return None  # a batch may make any number of steps
        limits.append(batches_in(trainer.max_steps, length, trainer.accumulate_grad_batches)[0])
    return min(limits, default=None)


def _default_checkpoint(trainer: Any) -> str:
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    return os.path.join(folder or os.path.join(trainer.default_root_dir, "checkpoints"), _REQUESTED)
