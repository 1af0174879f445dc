"""Reports one `fit`. Callbacks run before the module's hooks, so it wraps the methods that come after."""

from __future__ import annotations

import math
import os
import signal
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from trainhooks import Reading, Signals
from trainhooks.specs import Status

from .._adapter import Link
from .._patches import Patches
from .._reporter import batches_in
from . import _internals as internals
from ._resume import Resumption
from ._run import TrainerRun

# `ckpt_path="last"` takes the newest file whose name starts like this.
_REQUESTED = "last-requested.ckpt"
_SLURM_TOPIC = "lightning requeue"


class Training(TrainerRun):
    def __init__(self, link: Link, trainer: Any, kind: Any, callback: object) -> None:
        reading = Reading(
            lambda: internals.prefetched(trainer), epoch_limit=lambda: trainer.num_training_batches
        )
        super().__init__(link, trainer, kind, callback, reading=reading)
        self.resumption = Resumption(self)
        self.fit_loop = trainer.fit_loop
        self.epoch_loop = trainer.fit_loop.epoch_loop
        self.batches_heard = self.loop.hears("on_batch")
        self.processed_before_step: int | None = None  # while a batch's step has run, and is not reported
        self.steps_before_batch = 0
        self.batch: Any = None
        self.output: Any = None
        self.has_loss = False
        self.fetch_began = 0.0
        self.is_epoch_over = False
        self.requeue: Callable[[], None] | None = None  # Lightning's own answer to Slurm's signal
        self.is_requeue_due = False
        connector = trainer._logger_connector
        wrap = self.patches.wrap
        wrap(self.fit_loop, "on_advance_start", self.start_epoch)
        wrap(self.epoch_loop, "advance", self.advance)
        wrap(trainer.strategy, "training_step", self.training_step)
        wrap(connector, "update_train_step_metrics", self.end_batch)
        wrap(self.epoch_loop, "on_advance_end", self.after_batch)
        wrap(self.fit_loop, "on_advance_end", self.leave_epoch)
        wrap(connector, "on_epoch_end", self.end_epoch)
        for saver in trainer.checkpoint_callbacks:
            wrap(saver, "on_train_epoch_end", self.end_epoch)

    def run_stage(self, original: Callable[[], Any]) -> Any:
        with Patches() as patches:
            self.resumption.set_counters(patches)
            self.defer_requeue(patches)
            return super().run_stage(original)

    def start(self, **counts: Any) -> None:
        if not self.is_started:
            iteration = self.epoch_loop.batch_progress.total.processed
            super().start(iteration=iteration, step=self.trainer.global_step)
            self.settle()

    def describe(self) -> None:
        """Again at each epoch, since a callback may replace the optimizers, and the data may be reloaded."""
        super().describe()
        self.loop.run.total_iterations = _planned_batches(self.trainer)

    def start_epoch(self, original: Callable[[], None]) -> None:
        """A resumed epoch has no `on_train_epoch_start`."""
        if self.is_listening:
            self.describe()
            self.is_epoch_over = False
            self.loop.start_epoch(self.trainer.current_epoch + 1)
            self.resumption.before_epoch()
        original()

    def advance(self, original: Callable[..., None], *args: Any) -> None:
        self.fetch_began = perf_counter()
        if self.is_listening:
            self.resumption.before_batch()
        original(*args)

    def start_batch(self, batch: Any, index: int) -> None:
        if self.is_listening:
            self.steps_before_batch = self.trainer.global_step
            self.batch = batch if self.batches_heard else None
            self.loop.report_wait(perf_counter() - self.fetch_began)
            self.loop.start_batch(batch)

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Callbacks see the loss only after it was divided for accumulation."""
        self.has_loss = False  # under manual optimization, the updates happen inside the step
        output = original(*args, **kwargs)
        self.has_loss = output is not None  # without one, a GradScaler must not be asked to unscale
        if self.is_listening:
            self.processed_before_step = self.epoch_loop.batch_progress.total.processed
            self.output = output if self.batches_heard or self.loop.wants_batch_metrics else None
        return output

    def gradients_ready(self, optimizer: Any) -> None:
        """Under automatic optimization, this comes before Lightning clips them."""
        optimizer = getattr(optimizer, "optimizer", optimizer)
        if self.is_listening and self.has_loss and optimizer in self.loop.run.optimizers:
            self.loop.gradients_ready(optimizer)

    def report_batch(self) -> bool:
        """Report the batch whose step has run, if that is still to do."""
        if self.processed_before_step in (None, self.epoch_loop.batch_progress.total.processed):
            return False
        loop = self.loop
        batch, output = self.batch, self.output
        self.forget_batch()
        loss: Any = output.get("loss") if isinstance(output, Mapping) else output
        loss = loss.detach() if hasattr(loss, "detach") else loss
        metrics = self.logged.of_training(on_step=True)
        # As a logger, it gives what Lightning's loggers get, and adds a loss only where none is logged.
        is_logger = self.mailbox.sets_pace
        is_due = not is_logger or internals.loggers_are_due(self.trainer)
        if loss is not None and is_due and not (is_logger and any("loss" in name for name in metrics)):
            metrics["loss"] = loss
        elif loss is not None:
            loop.report_loss(loss)
        if metrics and is_due:
            loop.log_metrics(metrics, "train", "batch")
        if self.trainer.global_step > self.steps_before_batch:
            loop.report_step()
        if self.batches_heard:
            loop.report_batch(batch, output)
        loop.end_iteration()
        return True

    def forget_batch(self) -> None:
        self.processed_before_step = None
        self.batch = None
        self.output = None

    def catch_up(self) -> None:
        if self.is_listening:
            self.report_batch()
            if self.trainer.training:
                self.loop.log_metrics(self.logged.of_training(on_step=False), "train", "summary")

    def end_batch(self, original: Callable[[], None]) -> None:
        original()
        if not self.is_listening or self.report_batch():
            return
        if self.loop.run.iteration < self.resumption.batch_in_hand:  # the loader gave `None`
            self.loop.end_iteration()
        late = self.logged.of_training(on_step=True)  # a checkpoint came first
        if not self.mailbox.sets_pace or internals.loggers_are_due(self.trainer):
            self.loop.log_metrics(late, "train", "summary")

    def end_evaluation(self) -> None:
        self.resumption.is_validated = True
        super().end_evaluation()

    def after_batch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """It validates if that is due. Only after it does a resume have nothing to make up for."""
        is_last = self.epoch_loop._num_ready_batches_reached()
        if self.is_listening and not is_last and internals.validates_only_to_stop(self.trainer):
            self.loop.hold_place()
        original(fetcher)
        if self.is_listening and not is_last:
            self.settle()

    def leave_epoch(self, original: Callable[[], None]) -> None:
        """An epoch that a plugin's stop cuts short has no end: that comes after the resume."""
        if self.is_listening and self.is_stopping:
            self.loop.end_epoch(finished=False)
            self.save_last()
            return
        original()

    def end_epoch(self, original: Callable[..., None], *args: Any) -> None:
        """After the module's `on_train_epoch_end`: before the checkpoint, and before the values are reset."""
        if self.is_listening and not self.is_epoch_over and self.resumption.is_epoch_ending():
            self.is_epoch_over = True
            self.logged.reduce_epoch()
            self.catch_up()
            is_cut_short = self.trainer.should_stop or self.trainer.global_step == self.trainer.max_steps
            is_finished = self.epoch_loop._num_ready_batches_reached() or not is_cut_short
            internals.step_plateau_schedulers_now(self.trainer)
            self.loop.end_epoch(finished=is_finished)
            self.settle()
        if self.loop.may_save or not args:
            original(*args)

    def note(self) -> Any:
        return self.resumption.note()

    def stop(self) -> None:
        self.trainer.should_stop = True
        # These would put the stop off.
        self.patches.set(self.fit_loop, "min_epochs", 0)
        self.patches.set(self.epoch_loop, "min_steps", None)

    def defer_requeue(self, patches: Patches) -> None:
        """Lightning would save inside its signal handler, perhaps in the middle of an update."""
        number = internals.requeue_signal(self.trainer)
        if number is None:
            return
        handler: Any = signal.getsignal(number)
        self.requeue = lambda: handler(number, None)

        def request(name: str) -> None:
            self.is_requeue_due = True
            self.loop.run.share(_SLURM_TOPIC, True)
            self.loop.run.request_checkpoint()

        signals = Signals([number.name], plugin="Lightning's requeue")
        signals.listen(request)
        patches.callback(signals.close)

    def save(self) -> None:
        run = self.loop.run
        is_due = bool(run.share(_SLURM_TOPIC)) if run.world_size > 1 else self.is_requeue_due
        if is_due and self.requeue:
            requeue, self.requeue = self.requeue, None
            requeue()
        else:
            self.trainer.save_checkpoint(
                self.link.settings.get("checkpoint") or _default_checkpoint(self.trainer)
            )

    def save_at_stop(self) -> None:
        savers = self.trainer.checkpoint_callbacks
        if path := self.link.settings.get("save_at_stop"):
            self.trainer.save_checkpoint(path)
        elif "checkpoint" in self.link.settings or (savers and not any(map(internals.keeps_latest, savers))):
            self.save()

    def save_last(self) -> None:
        for saver in self.trainer.checkpoint_callbacks if self.loop.may_save else ():
            internals.save_latest(saver, self.trainer)

    def status(self) -> Status | None:
        return "stopped" if self.trainer.should_stop else None

    def finish(self, error: BaseException | None) -> None:
        self.forget_batch()
        super().finish(error)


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
