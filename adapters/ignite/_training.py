"""Reports one `run()` of a trainer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any

from ignite.engine import Events
from ignite.handlers.checkpoint import CheckpointEvents

from trainhooks import get_logger

from . import _internals as internals
from . import _monai as monai
from ._link import Link
from ._reading import reading_of

log = get_logger(__name__)

# The trainers that are running now, for an evaluator to find its own.
trainings: list[Training] = []


class Training:
    """One `run()` of the trainer."""

    def __init__(self, link: Link, engine: Any) -> None:
        self.link = link
        self.engine = engine
        self.loop = link.hooks.loop(
            framework="ignite", native=engine, catch_up=self.catch_up, reading=reading_of(engine)
        )
        own_losses = monai.losses_in if monai.is_monai(engine, "Workflow") else None
        self.read_output = link.given.output_transform or own_losses
        self.batches_heard = self.loop.hears("on_batch")
        # With several ranks, another one's plugins may want the mean of the metrics.
        self.wants_details = self.loop.run.world_size > 1 or any(
            map(self.loop.hears, ("on_batch", "on_metrics", "on_unlogged_losses"))
        )
        self.backward_event = monai.backward_event(engine, internals.step_of(engine))
        self.saver: Any = None
        self.fetch_began = 0.0
        self.warned: set[str] = set()
        self.evaluating: Callable[[], None] | None = None
        self.started = self.in_epoch = self.stepped = False
        self.error: BaseException | None = None

    @contextlib.contextmanager
    def report(self) -> Iterator[None]:
        engine, state = self.engine, self.engine.state
        was_paused, self.link.paused = self.link.paused, False
        self.fresh = internals.FreshMetrics(engine)
        trainings.append(self)
        self.handlers = contextlib.ExitStack()
        try:
            with self.handlers:
                self.handlers.enter_context(engine.add_event_handler(Events.STARTED, self.listen))
                self.handlers.enter_context(engine.add_event_handler(Events.INTERRUPT, self.pause))
                self.handlers.enter_context(internals.watch_steps(engine, self))
                self.handlers.enter_context(on_checkpoint(engine, self.checkpoint))
                # After `interrupt()`, the next run goes on with no STARTED.
                if was_paused and (state.max_epochs or iteration_limit(state)):
                    self.listen()
                    if self.link.paused_in_epoch:
                        self.epoch_started()
                yield
        except BaseException as error:
            self.loop.end(error=error)
            raise
        else:
            self.finish()
        finally:
            self.fresh.close()
            trainings.remove(self)
            vars(self).clear()  # the loop and the handlers point back here

    def listen(self) -> None:
        """Added this late, our handlers run after the user's metrics, evaluators and checkpoints."""
        for event, handler in (
            (Events.EPOCH_STARTED, self.epoch_started),
            (Events.ITERATION_COMPLETED, self.iteration_completed),
            (Events.EPOCH_COMPLETED, self.epoch_completed),
        ):
            self.handlers.enter_context(self.engine.add_event_handler(event, handler))
        # What plugins do in `on_epoch_end` belongs in the epoch's checkpoint.
        internals.move_before_checkpoints(self.engine, Events.EPOCH_COMPLETED)
        if self.loop.hears("on_data_wait"):
            self.listen_first(Events.GET_BATCH_COMPLETED, self.fetched)
            self.handlers.enter_context(
                self.engine.add_event_handler(Events.GET_BATCH_STARTED, self.fetching)
            )
        if self.backward_event and self.loop.hears("on_gradients"):
            self.listen_first(self.backward_event, self.backward_completed)
        for handler in monai.find(internals.handlers_of(self.engine), "ValidationHandler"):
            if handler.validator is not None and not hasattr(handler.validator, "_trainhooks"):
                self.warn_once(
                    "validation is not reported: put the adapter among the evaluator's val_handlers too, "
                    'or call attach(trainer, evaluators={"val": evaluator})'
                )
        self.start()
        self.obey()

    def listen_first(self, event: Any, handler: Callable[[], None]) -> None:
        self.handlers.enter_context(self.engine.add_event_handler(event, handler))
        internals.move_to_front(self.engine, event)

    def start(self) -> None:
        if not self.started:
            state = self.engine.state
            self.started = True
            self.link.name_parts(self.loop, self.engine)
            self.plan()
            self.loop.start(iteration=state.iteration, epoch=state.epoch)

    def plan(self) -> None:
        """Without a length, the data shows how long an epoch is only when it runs out."""
        state = self.engine.state
        in_epochs = state.max_epochs and state.epoch_length and state.max_epochs * state.epoch_length
        self.loop.run.total_iterations = iteration_limit(state) or in_epochs or None

    def fetching(self) -> None:
        self.fetch_began = perf_counter()

    def fetched(self) -> None:
        self.loop.report_wait(perf_counter() - self.fetch_began)

    def backward_completed(self) -> None:
        if monai.is_about_to_step(self.engine):
            self.loop.gradients_ready()

    def pause(self) -> None:
        self.link.paused, self.link.paused_in_epoch = True, self.in_epoch

    def obey(self) -> None:
        if self.loop.should_stop():
            self.engine.terminate()

    def epoch_started(self) -> None:
        self.error = None
        self.loop.end_epoch()  # `terminate_epoch` can skip EPOCH_COMPLETED
        if not self.loop.should_stop():
            self.plan()
            self.loop.start_epoch(self.engine.state.epoch)
            self.in_epoch = True
            self.summarize()
        self.obey()

    def iteration_completed(self) -> None:
        loop = self.loop
        if self.stepped:
            self.stepped = False
            if self.wants_details:
                self.report_details()
            if not loop.end_iteration():
                return
        else:  # an evaluator or a checkpoint came first
            self.summarize()
        if loop.should_save():
            self.save()
        self.obey()

    def epoch_completed(self) -> None:
        if self.error is None:
            self.in_epoch = False
            self.loop.end_epoch()
            self.obey()

    def report_details(self) -> None:
        loop, metrics = self.loop, self.fresh.take()
        if loop.wants_batch_metrics:
            output = self.engine.state.output
            if self.read_output:
                output = self.read_output(output)
            if isinstance(output, Mapping):
                metrics.update(output)
            elif isinstance(output, tuple | list):
                self.warn_once(
                    "no batch loss: the step returns a sequence; pass output_transform to attach()"
                )
            elif output is not None:
                metrics["loss"] = output
            loop.log_metrics(metrics, "train", "batch")
        if self.batches_heard:
            loop.report_batch(self.engine.state.batch, self.engine.state.output)

    def summarize(self) -> None:
        if metrics := self.fresh.take():
            self.loop.log_metrics(metrics, "train", "summary")

    def catch_up(self) -> None:
        if self.stepped:
            self.stepped = False
            self.report_details()
            self.loop.end_iteration()
        (self.evaluating or self.summarize)()

    def save(self) -> None:
        if self.saver is None:
            own = monai.find(internals.handlers_of(self.engine), "CheckpointSaver")
            self.saver = monai.as_saver(self.link.given.checkpoint or next(iter(own), None))
        if self.saver is None:
            self.warn_once("a plugin requests checkpoints, but none is saved: pass checkpoint= to attach()")
        else:
            self.saver(self.engine)

    def checkpoint(self, path: str) -> None:
        self.start()
        self.loop.log_checkpoint(path)

    @contextlib.contextmanager
    def handling(self, error: BaseException) -> Iterator[None]:
        self.error = error
        yield
        if internals.epoch_survives_error(self.engine):  # a handler swallowed it
            self.error = None

    def finish(self) -> None:
        engine, state = self.engine, self.engine.state
        if self.error is not None:
            self.loop.end(error=self.error)
        elif self.link.paused:
            self.loop.end("interrupted")
        else:
            at_limit = state.iteration >= (iteration_limit(state) or math.inf)
            self.loop.end("stopped" if engine.should_terminate and not at_limit else None)

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            log.warning(message)


def iteration_limit(state: Any) -> int | None:
    return getattr(state, "max_iters", None)  # Ignite 0.5.3 has none


def on_checkpoint(engine: Any, announce: Callable[[str], None]) -> Any:
    def saved() -> None:
        if path := internals.path_being_saved():
            announce(path)

    if not engine.has_registered_events(CheckpointEvents.SAVED_CHECKPOINT):
        engine.register_events(*CheckpointEvents)
    return engine.add_event_handler(CheckpointEvents.SAVED_CHECKPOINT, saved)
