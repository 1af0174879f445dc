"""`IgniteAdapter`, and what it reports of an engine's runs."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers.checkpoint import CheckpointEvents

from trainhooks import ConfigError, Hooks, get_logger

from .._checks import check_hooks, check_same_hooks
from .._subclass import mix_in, mix_out
from . import _internals as internals
from ._reading import reading_of

log = get_logger(__name__)

# The trainers that are running now, for an evaluator to find its own.
_trainings: list[_Training] = []


class IgniteAdapter:
    """Delivers the events of Ignite and MONAI engines to `hooks`."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = check_hooks(hooks)

    def attach(
        self,
        engine: Engine,
        evaluators: Mapping[str, Engine] | None = None,
        output_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        """Report every later `engine.run()`.

        Args:
            engine: The trainer.
            evaluators: Engines whose metrics are reported, each under its key as the stage.
            output_transform: Turns `state.output` into the batch's loss, or a mapping of its metrics.
        """
        evaluators = {} if evaluators is None else evaluators
        if not isinstance(evaluators, Mapping) or not all(isinstance(stage, str) for stage in evaluators):
            raise ConfigError('evaluators must map stage names to engines, as in {"val": evaluator}')
        engines = [engine, *evaluators.values()]
        for candidate in engines:
            if not isinstance(candidate, Engine):
                raise ConfigError(f"IgniteAdapter takes Ignite engines, not {type(candidate).__name__}")
        if len(set(map(id, engines))) < len(engines):
            raise ConfigError("one engine is given twice: each stage needs an evaluator of its own")
        link = getattr(engine, "_trainhooks", None) or _Link(self.hooks)
        check_same_hooks(link.hooks, self.hooks)
        link.output_transform = output_transform or link.output_transform
        link.add(engine, "val" if _is_monai(engine, "Evaluator") else None)
        for stage, evaluator in evaluators.items():
            link.add(evaluator, stage)

    def detach(self, engine: Engine) -> None:
        """Undo `attach`, for the evaluators too. A run in progress is still reported to its end."""
        link = getattr(engine, "_trainhooks", None)
        if link is not None and link.hooks is self.hooks:
            for member in {engine, *link.stages}:
                if getattr(member, "_trainhooks", None) is link:
                    mix_out(member, _Reported)
                    del member._trainhooks, member._trainhooks_stage


class _Link:
    """What a trainer and its evaluators share. Between runs it holds none of them."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self.output_transform: Callable[[Any], Any] | None = None
        self.stages: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self.paused = self.paused_in_epoch = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, (self.hooks,), {"output_transform": self.output_transform}

    def add(self, engine: Any, stage: str | None) -> None:
        engine._trainhooks, engine._trainhooks_stage = self, stage
        self.stages[engine] = stage
        mix_in(engine, _Reported)


class _Reported:
    """Mixed into an attached engine. An EXCEPTION_RAISED handler would change where exceptions go."""

    _trainhooks: _Link
    _trainhooks_stage: str | None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        link, stage = self._trainhooks, self._trainhooks_stage
        with _Training(link, self).report() if stage is None else _evaluation(link, self, stage):
            return super().run(*args, **kwargs)  # type: ignore[misc]

    def _handle_exception(self, error: BaseException) -> None:
        """Private to Ignite, and the only sign of an exception that the user's own handler swallows."""
        training = next((training for training in _trainings if training.engine is self), None)
        with training.handling(error) if training else contextlib.nullcontext():
            super()._handle_exception(error)  # type: ignore[misc]


class _Training:
    """One `run()` of the trainer."""

    def __init__(self, link: _Link, engine: Any) -> None:
        self.link = link
        self.engine = engine
        self.loop = link.hooks.loop(
            framework="ignite", native=engine, catch_up=self.catch_up, reading=reading_of(engine)
        )
        self.read_output = link.output_transform or (_monai_losses if _is_monai(engine, "Workflow") else None)
        self.evaluating: Callable[[], None] | None = None
        self.started = self.in_epoch = self.stepped = self.warned = False
        self.error: BaseException | None = None

    @contextlib.contextmanager
    def report(self) -> Iterator[None]:
        engine, state = self.engine, self.engine.state
        was_paused, self.link.paused = self.link.paused, False
        self.fresh = internals.FreshMetrics(engine)
        _trainings.append(self)
        self.handlers = contextlib.ExitStack()
        try:
            with self.handlers:
                self.handlers.enter_context(engine.add_event_handler(Events.STARTED, self.listen))
                self.handlers.enter_context(engine.add_event_handler(Events.INTERRUPT, self.pause))
                self.handlers.enter_context(internals.watch_steps(engine, self))
                self.handlers.enter_context(_on_checkpoint(engine, self.checkpoint))
                # After `interrupt()`, the next run goes on with no STARTED.
                if was_paused and (state.max_epochs or state.max_iters):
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
            _trainings.remove(self)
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
        self.start()
        self.obey()

    def start(self) -> None:
        if not self.started:
            state = self.engine.state
            self.started = True
            self.loop.start(iteration=state.iteration, epoch=state.epoch)

    def pause(self) -> None:
        self.link.paused, self.link.paused_in_epoch = True, self.in_epoch

    def obey(self) -> None:
        if self.loop.should_stop():
            self.engine.terminate()

    def epoch_started(self) -> None:
        self.error = None
        self.loop.end_epoch()  # `terminate_epoch` can skip EPOCH_COMPLETED
        if not self.loop.should_stop():
            self.loop.start_epoch(self.engine.state.epoch)
            self.in_epoch = True
            self.summarize()
        self.obey()

    def iteration_completed(self) -> None:
        if self.stepped:
            self.report_batch()
        else:  # an evaluator or a checkpoint came first
            self.summarize()
        if self.loop.should_stop():
            self.engine.terminate()

    def epoch_completed(self) -> None:
        if self.error is None:
            self.in_epoch = False
            self.loop.end_epoch()
            self.obey()

    def report_batch(self) -> None:
        loop, self.stepped = self.loop, False
        metrics = self.fresh.take()
        if loop.wants_batch_metrics:
            output = self.engine.state.output
            if self.read_output:
                output = self.read_output(output)
            if isinstance(output, Mapping):
                metrics.update(output)
            elif isinstance(output, tuple | list):
                self.warn_of_output()
            elif output is not None:
                metrics["loss"] = output
            loop.log_metrics(metrics, "train", "batch")
        loop.end_iteration()

    def summarize(self) -> None:
        if metrics := self.fresh.take():
            self.loop.log_metrics(metrics, "train", "summary")

    def catch_up(self) -> None:
        if self.stepped:
            self.report_batch()
        (self.evaluating or self.summarize)()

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
            at_limit = state.max_iters is not None and state.iteration >= state.max_iters
            self.loop.end("stopped" if engine.should_terminate and not at_limit else None)

    def warn_of_output(self) -> None:
        if not self.warned:
            self.warned = True
            log.warning("no batch loss: the step returns a sequence; pass output_transform to attach()")


@contextlib.contextmanager
def _evaluation(link: _Link, engine: Any, stage: str) -> Iterator[None]:
    """One `run()` of an evaluator: part of the trainer's run if there is one, or else a run of its own."""
    with contextlib.ExitStack() as stack:
        fresh = stack.enter_context(contextlib.closing(internals.FreshMetrics(engine)))

        def report() -> None:
            # Before the end, a running metric holds only a part of the data.
            if engine.last_event_name != Events.ITERATION_COMPLETED and (metrics := fresh.take()):
                loop.log_metrics(metrics, stage, "summary")

        # An evaluator may serve several trainers, and remembers only the last that it was attached with.
        owners = (t for t in reversed(_trainings) if engine in t.link.stages or t.link.hooks is link.hooks)
        if training := next(owners, None):
            stage = training.link.stages.get(engine) or stage
            training.start()
            loop, training.evaluating = training.loop, report
            stack.callback(setattr, training, "evaluating", None)
        else:
            kind: Any = "test" if stage == "test" else "validate"
            loop = stack.enter_context(
                link.hooks.loop(kind, framework="ignite", native=engine, catch_up=report)
            )
        stack.enter_context(_on_checkpoint(engine, loop.log_checkpoint))
        yield
        report()
        if training and loop.run.world_size == 1:  # with more ranks, perhaps only this one evaluates
            training.obey()


def _on_checkpoint(engine: Any, announce: Callable[[str], None]) -> Any:
    def saved() -> None:
        if path := internals.path_being_saved():
            announce(path)

    if not engine.has_registered_events(CheckpointEvents.SAVED_CHECKPOINT):
        engine.register_events(*CheckpointEvents)
    return engine.add_event_handler(CheckpointEvents.SAVED_CHECKPOINT, saved)


def _is_monai(engine: object, name: str) -> bool:
    return any(cls.__module__.startswith("monai.") and cls.__name__ == name for cls in type(engine).__mro__)


def _monai_losses(output: Any) -> dict[str, Any]:
    """MONAI's output holds the images too, and is split by sample, with the batch's loss in each."""
    sample = output[0] if isinstance(output, list) and output else output
    if not isinstance(sample, Mapping):
        return {}
    return {str(name): value for name, value in sample.items() if str(name).endswith("loss")}
