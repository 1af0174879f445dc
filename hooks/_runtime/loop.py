"""`Loop`: what a training loop, or an adapter in its place, reports a run to."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from threading import get_ident
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, get_args

from .._values.errors import suggest
from .._values.logging import get_logger
from .._values.metrics import ReadOnly
from .._values.params import flatten_params
from ..specs import ArtifactKind, Scope, Status
from . import agreement, lifecycle, signals
from .artifacts import LogsArtifacts
from .averaging import Averager
from .checkpoints import AwaitedCheckpoint
from .evaluation import Evaluation, end_evaluations
from .losses import UnloggedLosses
from .parts import name_parts
from .plain import PlainLoop
from .queue import EventQueue, Gate, check_stage
from .resume.bookmark import Bookmark
from .run import Run
from .saved import Standing
from .state import IN_BATCH, IN_EPOCH, OUTSIDE, READ, VALIDATED, RunState
from .updates import Updates

if TYPE_CHECKING:
    from .resume.passes import Pass

T = TypeVar("T")

log = get_logger("trainhooks")


class Owner(Protocol):
    """What a loop needs of the `Hooks` that made it."""

    _state: RunState
    _before_save: Callable[[], None] | None
    _params: Mapping[str, Any]
    _stateful: Mapping[str, Any]
    _log_every: int
    _sync_every: int
    _average_metrics: bool


class Loop(LogsArtifacts):
    """One run, made by `hooks.loop()`.

    A plain loop uses `with`, `epochs`, `iterations` and the `log_*` methods. An adapter calls `start`,
    `start_epoch`, `end_iteration`, `end_epoch` and `end` itself, and asks `should_stop` after each.
    """

    def __init__(
        self,
        hooks: Owner,
        state: RunState,
        queue: EventQueue,
        bookmark: Bookmark,
        catch_up: Callable[[], None] | None,
    ) -> None:
        self.run = Run(state)
        self._hooks = hooks
        self._state = state
        self._queue = queue
        self._failures = queue.failures
        self._bookmark = bookmark
        self._adapter_catch_up = catch_up
        self._plain = PlainLoop(state)
        self._updates = Updates(state, queue)
        self._losses = UnloggedLosses(queue)
        self._average = Averager() if state.shared and hooks._average_metrics else None
        self._metrics_wanted = (
            bool(self._average) or queue.metrics_heard
        )  # every rank takes part in an average
        self._log_every = hooks._log_every
        self._send_iteration_end = queue.dispatcher.channels["on_iteration_end"].send
        self._named: object = None  # keeps alive what the state holds weakly
        self._outer_exception: BaseException | None = None

    # A plain loop

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end("stopped" if self._plain.left_early and error is None else None, error)

    def epochs(self, count: int) -> Iterator[int]:
        """Yield epoch numbers up to `count`, from where a restored state left off, until a stop."""
        return self._plain.epochs(self, count)

    def iterations(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield one epoch's batches, and count each one when the loop's body has finished with it.

        Give it the whole epoch's data. After a resume it yields the batches that are left.
        """
        self._catch_up()
        yield from self._plain.iterations(self, batches)

    def numbered(self, batches: Iterable[T], start: int = 0) -> Iterator[tuple[int, T]]:
        """`iterations`, with each batch's index as `enumerate` gives it in an unbroken run."""
        for batch in self.iterations(batches):
            yield start + self._state.finished - self._plain.begins_after, batch

    # What any loop reports

    def log_metrics(
        self, metrics: Mapping[str, Any], stage: str = "train", scope: Scope | None = None
    ) -> None:
        """Deliver metrics. By default, `train` metrics in the body of `iterations` are the batch's."""
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(f'metrics must be a mapping like {{"loss": loss}}, not {type(metrics).__name__}')
        state = self._state
        queue = self._queue
        if scope is None:
            scope = "batch" if state.phase is IN_BATCH and stage == "train" else "summary"
        if scope == "summary" or queue.busy or get_ident() != queue.thread:
            self._log_summary(metrics, stage)
            return
        if scope != "batch":
            raise ValueError(f"scope must be 'batch' or 'summary', not {scope!r}")
        if state.phase is OUTSIDE:
            raise self._misuse("batch metrics need an epoch: call start_epoch() first")
        if stage != "train":
            check_stage(stage)
        iteration = state.finished + 1
        state.iteration = iteration
        if self._losses.shown:
            self._losses.show(metrics, iteration)
        if self._metrics_wanted and not iteration % self._log_every:
            values = self._losses.release(metrics) if self._losses.held else queue.convert_batch(metrics)
            if self._average:
                values = self._average(values)
            if values:
                queue.send("on_metrics", values, stage, scope, iteration, state.epoch)
                if queue.outbox or queue.unwritten or self._failures.fatal is not None:
                    queue.flush()
        elif self._losses.heard:
            self._losses.hold(metrics, iteration)

    def log_params(self, params: object) -> None:
        """Deliver params: a mapping, an argparse Namespace or a dataclass."""
        self._require_start()
        self._queue.post_params(params)

    def log_checkpoint(
        self, path: str | os.PathLike[str], *, written: Callable[[], bool] | None = None
    ) -> None:
        """Deliver `on_checkpoint` once the file exists.

        For a save in the background, `written` tells whether that is over, as a future's `done` does.
        """
        self._before_note()
        self._queue.post_checkpoint(AwaitedCheckpoint(os.fspath(path), written))

    def evaluation(self, stage: str = "val") -> Evaluation:
        """An evaluation, to enter before its batches and to leave after logging its metrics."""
        check_stage(stage)
        return Evaluation(stage, self._state.stages, self._queue, self._before_note)

    def gradients_ready(self, optimizer: Any = None) -> None:
        """Deliver `on_gradients` now, for one optimizer or all: after `unscale_`, and before you clip.

        Without this call, it fires before torch's functions for clipping, or else in `optimizer.step()`.
        """
        if self._updates.heard and self.run.optimizers:
            self._updates.gradients_ready(optimizer)

    def should_save(self) -> bool:
        """Whether to save a checkpoint now, since a plugin has requested one. Ask after each update."""
        is_due = agreement.take_checkpoint(self._state)
        if is_due and self._state.shared:
            self._gather()
        return is_due

    def should_stop(self, *, sync: bool = False) -> bool:
        """Whether training must end now. Ranks agree in here, so all must call it at the same places.

        With `sync` they agree at once, and each hands over its part of a checkpoint: do that before a save.
        """
        state = self._state
        if sync:
            self._check_before_save()
        if state.shared and sync:
            self._gather()
        elif state.agreement_due:
            agreement.agree(state, self._failures, gather=state.epoch_finished)
        if state.stop_reason is not None and agreement.is_stop_due(state):
            if state.phase is IN_EPOCH and not sync:
                self.hold_place()
            return True
        return self._failures.raised is not None

    # What an adapter reports

    @property
    def resume_point(self) -> Standing | None:
        """Before `start`: where the loaded checkpoint stands, for the framework's counters to be set to."""
        return lifecycle.resume_point(self._hooks._state)

    @property
    def restores_generators(self) -> bool:
        """After `start`: whether the random generators are put back, so that the framework must not."""
        return self._bookmark.restores_generators

    @property
    def may_save(self) -> bool:
        """False once a plugin has found the weights spoiled, or has failed."""
        return self._state.stop_saves and self._failures.raised is None

    def check_save(self) -> bool:
        """Have this rank's guards look at the weights before a save, and return `may_save`."""
        self._before_save()
        return self.may_save

    def hold_place(self) -> None:
        """The framework stops in mid-epoch. A later checkpoint gets the generators as they are now."""
        self._bookmark.freeze()

    def hears(self, hook: str) -> bool:
        """Whether any plugin on this rank has a hook, such as `"on_batch"`. If not, spare the work."""
        return self._queue.hears(hook)

    def name_parts(self, model: Any = None, optimizers: Any = (), scaler: Any = None) -> None:
        """Name the model, its optimizers and their GradScaler: before `start`, and when they are replaced."""
        self._named = name_parts(self._state, model, optimizers, scaler)
        if self._queue.gate is Gate.OPEN:
            self._updates.watch()

    @property
    def wants_batch_metrics(self) -> bool:
        """Whether the metrics of the batch now in progress are of use. If not, spare the work."""
        is_delivered = self._metrics_wanted and not (self._state.finished + 1) % self._log_every
        return is_delivered or self._losses.heard or self._losses.shown

    def start(
        self, *, iteration: int | None = None, epoch: int = 0, params: object = None, step: int | None = None
    ) -> None:
        """Deliver `on_run_start` and `on_params`. If a plugin cannot start, end the run and raise.

        `iteration`, `epoch` and `step` are the framework's own counts of what is done. Without them, training
        starts from the restored state or from zero, and a validation or a test keeps the last counters.
        """
        hooks = self._hooks
        state = self._state
        previous = hooks._state
        if self._queue.gate is not Gate.NEW:
            raise RuntimeError("a loop serves one run: make a new one with hooks.loop()")
        if previous.queue:
            raise RuntimeError("these hooks are already in a run: end it first, or use a second Hooks")
        goes_on = lifecycle.take_up_counters(state, previous, iteration, epoch)
        if state.resumed and not (goes_on or previous.id or state.rank) and hooks._stateful:
            names = ",".join(hooks._stateful)
            log.warning("training resumes, but the state of the hooks was not loaded", starting_afresh=names)
        lifecycle.join_job(state)
        hooks._state = state
        hooks._before_save = self._before_save
        state.queue = self._queue
        try:
            if state.kind == "fit":
                self._start_training(step, previous.standing if goes_on else None, previous.loaded)
            self._queue.start_plugins(self.run)
            agreement.agree(state, self._failures)
            self._queue.open(ReadOnly({**_framework_params(params), **hooks._params}))
            agreement.agree(state, self._failures)
            self._updates.watch()
        except BaseException as error:
            self._finish(None, error)
            raise
        self._bookmark.prepare_epoch(is_provisional=True)
        self._outer_exception = sys.exception()

    def prepare_epoch(self) -> None:
        """Call this ahead of the user's code for an epoch's start, if `start_epoch` comes after that code."""
        self._bookmark.prepare_epoch()

    def start_epoch(self, epoch: int | None = None) -> None:
        """Enter the given epoch, counted from 1, or else the next. An epoch still open is ended first."""
        if not self._queue.idle or self._state.kind != "fit":
            raise self._misuse("only a run of kind 'fit' has epochs, and only its own loop may start them")
        if epoch is not None and epoch < 1:
            raise ValueError(f"epochs count from 1, so epoch {epoch} cannot start")
        self.end_epoch()
        self._bookmark.enter_epoch()
        self._state.enter_epoch(epoch)
        self._queue.deliver("on_epoch_start", self._state.epoch)

    def open(self, data: Iterable[T], *, slot: int = 0, spans_epochs: bool = False) -> Pass[T]:
        """Use this in place of `iter(data)` for training data. After a resume it gives what is left.

        Args:
            data: A whole epoch's batches.
            slot: Which data this is, where an epoch reads several.
            spans_epochs: Whether the next epoch goes on with this iterator.
        """
        return self._bookmark.open(data, slot, spans_epochs)

    def start_batch(self, batch: Any) -> None:
        """Deliver `on_batch_start`, before a training batch's step."""
        if self._queue.idle:
            self._queue.deliver_at(self._state.finished + 1, "on_batch_start", batch)

    def report_wait(self, seconds: float) -> None:
        """Deliver `on_data_wait`, with the time that fetching training data has just taken."""
        if self._queue.idle:
            self._queue.deliver("on_data_wait", seconds)

    def report_loss(self, loss: Any) -> None:
        """Show guards the loss of the batch in progress, where the framework logs only a mean."""
        if self._losses.shown:
            self._losses.show({"loss": loss}, self._state.finished + 1)
        if self._losses.heard:
            self._losses.hold({"loss": loss}, self._state.finished + 1)

    def report_step(self) -> None:
        """Count an update by an optimizer that cannot be named. It needs `start(step=...)`."""
        self._state.count_step()

    def report_batch(self, batch: Any, output: Any = None) -> None:
        """Deliver `on_batch` for the training batch that is about to end."""
        state = self._state
        if state.phase is OUTSIDE or not self._queue.idle:
            raise self._misuse("a training batch needs an epoch, and cannot be reported inside a hook")
        index = state.finished + 1 - state.epoch_start
        self._queue.deliver_at(state.finished + 1, "on_batch", batch, output, "train", index)

    def end_iteration(self) -> bool:
        """Count one finished training batch. False means that neither a stop nor a checkpoint is due."""
        state = self._state
        queue = self._queue
        if state.phase is OUTSIDE or queue.busy:
            raise self._misuse("an iteration needs an epoch, and cannot end inside a hook")
        iteration = state.finished + 1
        state.finished = iteration
        state.iteration = iteration
        state.phase = IN_EPOCH
        if state.shared and not iteration % self._hooks._sync_every:
            state.agreement_due = True
        # `queue.deliver`, written out: this is the hot path.
        queue.busy = True
        try:
            self._send_iteration_end(self.run, iteration, state.epoch)
        finally:
            queue.busy = False
        if queue.outbox or queue.unwritten or self._failures.fatal is not None:
            queue.flush()
        is_asked = state.stop_reason is not None or state.checkpoint_requested_at is not None
        return state.shared or is_asked or self._failures.raised is not None

    def end_epoch(self, *, finished: bool | None = None) -> None:
        """Leave the open epoch, if there is one. By default it is `finished` unless a stop cut it short."""
        if self._state.phase is not OUTSIDE:
            self._leave_epoch(finished=not self._state.stopping if finished is None else finished)
        self._state.agreement_due = self._state.shared

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """A `with` block around a save by the framework, from `on_save_start` to `on_save_end`."""
        self._catch_up()
        with self._queue.bracket("on_save_start", "on_save_end"):
            yield

    def end(self, status: Status | None = None, error: BaseException | None = None) -> None:
        """End the run, once. Without `status` it follows from `error` and from any `run.stop()`.

        With an `error` this raises nothing of its own, so that the user's exception arrives unchanged.
        A run that fails before its start is started first, so that plugins hear of it.
        """
        if status is not None and status not in get_args(Status):
            raise ValueError(f"there is no status {status!r}. {suggest(str(status), get_args(Status))}")
        if error is not None and self._queue.gate is Gate.NEW:
            self._state.shared = False  # the other ranks are elsewhere
            with contextlib.suppress(Exception):
                self.start()
        # A forked child that exits unwinds its parent's `with` statement too.
        if self._queue.gate in (Gate.NEW, Gate.CLOSED) or os.getpid() != self._queue.process:
            return
        if error is None and self._failures.raised is not None:  # the user's handler swallowed it
            status = None
            error = self._failures.raised
        if error is not None or status in ("failed", "interrupted"):
            self._finish(status, error)
            return
        try:
            self._wind_down()
        except BaseException as late:
            self._finish(None, late)
            raise
        self._finish("stopped" if agreement.is_stop_asked(self._state) else status or "completed", None)
        self._failures.raise_fatal()

    def _start_training(self, step: int | None, resumed_from: Standing | None, is_loaded: bool) -> None:
        state = self._state
        if step is None and not state.optimizers:
            state.step = None
        elif state.step is None:
            state.step = state.finished if step is None else step
        self._bookmark.begin(resumed_from)
        if reason := signals.held_stop(state.job_id if resumed_from and is_loaded else None):
            self.run.stop(reason, requeue=True)

    def _wind_down(self) -> None:
        self._leave_epoch(finished=False)
        self._catch_up()
        self._queue.flush()
        if agreement.is_checkpoint_overdue(self._state) and self._state.stop_saves:
            log.warning("a plugin requested a checkpoint, but the loop never asked loop.should_save()")
        agreement.agree(self._state, self._failures, gather=True)

    def _finish(self, status: Status | None, error: BaseException | None) -> None:
        state = self._state
        with signals.kept_until_the_end(), contextlib.ExitStack() as in_any_case:
            in_any_case.callback(self._let_go, error)
            status = status or ("failed" if isinstance(error, Exception) else "interrupted")
            in_any_case.callback(self._queue.close, status, error)
            in_any_case.callback(end_evaluations, state.stages, self._queue)
            in_any_case.callback(state.leave_epoch, finished=False)
            in_any_case.callback(self._updates.close)
            self._bookmark.close()
        self._queue.dispatcher.log_summary(costs=state.rank == 0)

    def _let_go(self, error: BaseException | None) -> None:
        """Drop whatever leads to the trainer: a traceback does too."""
        self._state.stats = self._queue.dispatcher.stats()
        self._state.queue = None
        self._hooks._before_save = None
        self._adapter_catch_up = None
        self._outer_exception = None
        self._failures.raised = None
        if error is not None:
            self._failures.fatal = None

    def _log_summary(self, metrics: Mapping[str, Any], stage: str) -> None:
        state = self._state
        self._require_start()
        if not (state.phase is IN_BATCH and stage == "system"):  # a measurement says nothing of the step
            self._catch_up()
        if self._queue.idle and stage != "system":
            if metrics:
                self._release_losses()
            state.has_scores |= bool(metrics) and stage != "train"
            if state.phase is READ and state.epoch_finished and stage != "train":
                state.phase = VALIDATED
        self._queue.post_metrics(metrics, stage)

    def _log_artifact(self, kind: ArtifactKind, name: str, value: Any, stage: str | None) -> None:
        self._require_start()
        self.run._log_artifact(kind, name, value, stage)

    def _release_losses(self) -> None:
        if self._losses.held and self._queue.idle:
            self._losses.release({})

    def _gather(self) -> None:
        self._catch_up()
        agreement.agree(self._state, self._failures, gather=True)

    def _leave_epoch(self, *, finished: bool) -> None:
        state = self._state
        if state.phase is not OUTSIDE:
            self._catch_up()
            self._release_losses()
            self._queue.flush()
            state.leave_epoch(finished=finished)
            try:
                self._queue.deliver("on_epoch_end", state.epoch, state.iteration)
            finally:
                self._bookmark.leave_epoch()

    def _before_note(self) -> None:
        self._require_start()
        self._catch_up()

    def _check_before_save(self) -> None:
        self._catch_up()
        self._release_losses()
        if self._queue.idle and self._state.kind == "fit":
            self._queue.deliver("on_save_check", self._state.known_optimizers)

    def _before_save(self) -> None:
        self._check_before_save()
        if self._queue.idle:  # even before the ranks have agreed: this one may be alone in saving
            self._failures.raise_fatal()
        # After its validation, a plain loop's epoch has nothing left to report.
        if self._state.phase is VALIDATED and self._queue.idle and not self._state.stages:
            self._leave_epoch(finished=True)

    def _catch_up(self) -> None:
        if not self._queue.idle:
            return
        if catch_up := self._adapter_catch_up:
            self._adapter_catch_up = None  # it logs, which would call it again
            try:
                catch_up()
            finally:
                self._adapter_catch_up = catch_up
        # Inside an exception handler, the batch is the one that failed.
        elif self._state.phase is IN_BATCH and sys.exception() is self._outer_exception:
            self._plain.end_batch(self)

    def _require_start(self) -> None:
        if self._queue.gate is Gate.NEW:
            raise self._misuse()

    def _misuse(self, otherwise: str = "") -> RuntimeError:
        by_gate = {
            Gate.NEW: "this run has not started: use `with hooks.loop() as loop:`, or call start()",
            Gate.CLOSED: "this run has ended: make a new one with hooks.loop()",
        }
        return RuntimeError(by_gate.get(self._queue.gate, otherwise))


def _framework_params(params: object) -> Mapping[str, Any]:
    try:
        return flatten_params({} if params is None else params)
    except Exception as error:  # the user did not ask for these, so they must not end the run
        log.warning("the framework's hyperparameters are left out", reason=str(error))
        return {}
