"""Reports one `run()` of a trainer."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from ignite.engine import DeterministicEngine, Events

from trainhooks import Reading
from trainhooks.specs import Status

from .._adapter import Link
from .._patches import Patches
from . import _internals as internals
from . import _monai as monai
from ._engine import EngineReporter
from ._resume import Resumption

_OF_METRICS = ("on_metrics", "on_unlogged_losses", "on_batch_losses")


class Training(EngineReporter):
    def __init__(self, link: Link, engine: Any) -> None:
        super().__init__(link, engine, reading=Reading(ahead=lambda: 0, keeps_iterator=True))
        loop = self.loop
        own_losses = monai.losses_in if monai.is_monai(engine, "Workflow") else None
        self.read_output = link.settings.get("output_transform", own_losses)
        self.batches_heard = loop.hears("on_batch")
        # With several ranks, another one's plugins may want the mean of the metrics.
        self.wants_details = (
            loop.run.world_size > 1 or self.batches_heard or any(map(loop.hears, _OF_METRICS))
        )
        self.fresh = internals.FreshMetrics(engine)
        self.resumption = Resumption(self)
        self.saver: Any = None
        self.fetch_began = 0.0
        self.is_stepped = False  # a step has returned, and its batch is not reported yet
        self.is_in_epoch = False
        self.output_names: set[str] = set()
        self.last_of_epoch = math.inf  # in the engine's count
        self.error: BaseException | None = None

    def run(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        engine = self.trainer
        self.patches.callback(self.fresh.close)
        self.on(Events.STARTED, self.listen)
        self.on(Events.INTERRUPT, lambda: self.link.settings.update(paused_in_epoch=self.is_in_epoch))
        self.watch_saves(engine, self.patches)
        self.resumption.keep_from_starting_over()
        # No event comes before the user's handlers, or tells of an error that they swallow.
        self.patches.wrap(engine, "_process_function", self.step)
        self.patches.wrap(engine, "_handle_exception", self.handle_exception)
        if not isinstance(engine, DeterministicEngine):  # which finds its own place
            self.patches.wrap(engine, "_setup_dataloader_iter", self.open_data)
            self.patches.set(engine, "set_data", self.set_data)
        # After `interrupt()`, the next run goes on with no STARTED.
        paused_in_epoch = self.link.settings.pop("paused_in_epoch", None)
        if paused_in_epoch is not None and (engine.state.max_epochs or iteration_limit(engine.state)):
            self.listen()
            if paused_in_epoch:
                self.epoch_started()
        state = original(*args, **kwargs)
        self.catch_up()
        return state

    def on(self, event: Any, handler: Callable[[], None], *, is_first: bool = False) -> None:
        self.patches.enter_context(self.trainer.add_event_handler(event, handler))
        if is_first:
            internals.move_to_front(self.trainer, event)

    def listen(self) -> None:
        """Added this late, our handlers run after the user's metrics, evaluators and checkpoints."""
        engine = self.trainer
        loop = self.loop
        internals.move_to_end(engine, Events.ITERATION_COMPLETED, self.holds_hooks, self.patches)
        self.on(Events.EPOCH_STARTED, self.resumption.before_epoch, is_first=True)
        self.on(Events.EPOCH_STARTED, self.epoch_started)
        self.on(Events.ITERATION_COMPLETED, self.iteration_completed)
        self.on(Events.EPOCH_COMPLETED, self.epoch_completed)
        # What plugins do in `on_epoch_end` belongs in the epoch's checkpoint.
        internals.move_before_checkpoints(engine, Events.EPOCH_COMPLETED)
        if loop.hears("on_batch_start"):
            self.on(Events.ITERATION_STARTED, lambda: loop.start_batch(engine.state.batch))
        if loop.hears("on_data_wait"):
            self.on(Events.GET_BATCH_STARTED, lambda: setattr(self, "fetch_began", perf_counter()))
            self.on(
                Events.GET_BATCH_COMPLETED,
                lambda: loop.report_wait(perf_counter() - self.fetch_began),
                is_first=True,
            )
        self.start()
        if loop.run.world_size > 1:
            loop.run.share("ignite checkpoints", sum(map(self.holds_hooks, internals.checkpoints_of(engine))))
            loop.should_stop(sync=True)
            self.saves_on_all_ranks = len(set(loop.run.share("ignite checkpoints").values())) == 1
        self.resumption.count_epoch_handlers()
        if not self.settle():
            self.resumption.finish_epoch()

    def start(self, **counts: Any) -> None:
        if not self.is_started:
            self.resumption.set_counters()
            self.plan()
            super().start(iteration=self.trainer.state.iteration, epoch=self.trainer.state.epoch)

    def plan(self) -> None:
        """Without a length, the data shows how long an epoch is only when it runs out."""
        state = self.trainer.state
        in_epochs = state.max_epochs and state.epoch_length and state.max_epochs * state.epoch_length
        self.loop.run.total_iterations = iteration_limit(state) or in_epochs or None

    def open_data(self, original: Callable[[], None]) -> None:
        if self.trainer.state.dataloader is None:
            original()
        else:
            self.set_data(self.trainer.state.dataloader)

    def set_data(self, data: Any) -> None:
        self.trainer.state.dataloader = data
        self.trainer._dataloader_iter = iter(self.loop.open(data, spans_epochs=True))

    def epoch_started(self) -> None:
        state = self.trainer.state
        self.error = None
        self.resumption.after_epoch_handlers()
        self.loop.end_epoch()  # `terminate_epoch` can skip EPOCH_COMPLETED
        if not self.settle():
            self.plan()
            self.last_of_epoch = (
                state.iteration + (state.epoch_length or math.inf) - (self.trainer._init_iter or 0)
            )
            self.loop.start_epoch(state.epoch)
            self.is_in_epoch = True
            self.report_summary()
            self.settle()

    def step(self, original: Callable[[Any, Any], Any], engine: Any, batch: Any) -> Any:
        output = original(engine, batch)
        self.is_stepped = True
        return output

    def iteration_completed(self) -> None:
        if self.is_stepped:
            self.is_stepped = False
            if self.wants_details:
                self.report_details()
            if not self.loop.end_iteration():
                return
        else:  # an evaluator or a checkpoint came first
            self.report_summary()
        # On an epoch's last batch, a save and a stop wait for its scheduler step and its validation.
        if self.trainer.state.iteration != self.last_of_epoch or not self.loop.may_save:
            self.settle()

    def epoch_completed(self) -> None:
        if self.error is None:
            self.is_in_epoch = False
            self.loop.end_epoch(finished=True)
            self.settle()

    def report_details(self) -> None:
        loop = self.loop
        state = self.trainer.state
        metrics = self.fresh.take()
        if loop.wants_batch_metrics:
            output = self.read_output(state.output) if self.read_output else state.output
            if isinstance(output, tuple | list):
                self.warn_once(
                    "no batch loss: the step returns a sequence; pass output_transform to attach()"
                )
            elif output is not None:
                own = output if isinstance(output, Mapping) else {"loss": output}
                self.output_names.update(own)
                metrics.update(own)
            loop.log_metrics(metrics, "train", "batch")
        if self.batches_heard:
            loop.report_batch(state.batch, state.output)

    def report_summary(self) -> None:
        metrics = self.fresh.take()
        # The step's output wins over a running metric of its name, also one that is written late.
        if self.is_in_epoch and not self.resumption.handlers_entered:
            metrics = {name: value for name, value in metrics.items() if name not in self.output_names}
        if metrics:
            self.loop.log_metrics(metrics, "train", "summary")

    def catch_up(self) -> None:
        if self.is_stepped:
            self.is_stepped = False
            self.report_details()
            self.loop.end_iteration()
        self.report_summary()

    def note(self) -> Any:
        return self.trainer.state.iteration, self.resumption.handlers_entered

    def stop(self) -> None:
        self.trainer.terminate()

    def save(self) -> None:
        if not self._find_saver():
            self.warn_once("a plugin requests checkpoints, but none is saved: pass checkpoint= to attach()")
            return
        with Patches() as patches:
            patches.set(self, "saves_on_all_ranks", False)  # the ranks have just met
            self.saver(self.trainer)

    def save_at_stop(self) -> None:
        self.loop.should_stop(sync=True)
        if self._find_saver():
            self.save()

    def _find_saver(self) -> Any:
        if self.saver is None:
            own = monai.find(internals.handlers_of(self.trainer), "CheckpointSaver")
            resumable = filter(self._keeps_latest, internals.checkpoints_of(self.trainer))
            given = self.link.settings.get("checkpoint") or next(iter([*own, *resumable]), None)
            self.saver = monai.as_saver(given)
            if self.saver is not given:
                self.watch_checkpoint(self.saver, self.patches, is_monais=True)
        return self.saver

    def _keeps_latest(self, checkpoint: Any) -> bool:
        """One that ranks its files by a score or an epoch could pass over a later save for ours."""
        is_ranked = checkpoint.score_function or checkpoint.global_step_transform
        return self.holds_hooks(checkpoint) and not is_ranked

    def handle_exception(self, original: Callable[[BaseException], None], error: BaseException) -> None:
        self.error = error
        original(error)
        if internals.epoch_survives_error(self.trainer):  # a handler swallowed it
            self.error = None

    def status(self) -> Status | None:
        if "paused_in_epoch" in self.link.settings:
            return "interrupted"
        at_limit = self.trainer.state.iteration >= (iteration_limit(self.trainer.state) or math.inf)
        return "stopped" if self.trainer.should_terminate and not at_limit else None

    def finish(self, error: BaseException | None) -> None:
        super().finish(error or self.error)


def iteration_limit(state: Any) -> int | None:
    return getattr(state, "max_iters", None)  # Ignite 0.5.3 has none
