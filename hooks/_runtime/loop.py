"""`Loop`: what a training loop, or an adapter in its place, reports a run to."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from threading import get_ident
from typing import Any, Self, TypeVar

from .._values.logging import get_logger
from ..specs import ArtifactKind, Scope, Status
from .artifacts import LogsArtifacts
from .averaging import Averager
from .checkpoints import AwaitedCheckpoint
from .counters import IN_BATCH, IN_EPOCH, OUTSIDE, READ, VALIDATED
from .evaluation import Evaluation, end_evaluations
from .life import Counts, Duties, Life
from .losses import UnloggedLosses
from .parts import HOW_TO_NAME, Parts
from .plain import PlainLoop
from .queue import State, check_stage
from .run import Live
from .updates import Updates

T = TypeVar("T")

log = get_logger("trainhooks")


class Loop(LogsArtifacts):
    """One run, made by `hooks.loop()`.

    A plain loop uses `with`, `epochs`, `iterations` and the `log_*` methods. An adapter calls `start`,
    `start_epoch`, `end_iteration`, `end_epoch` and `end` itself, and asks `should_stop` after each.

    An adapter's `catch_up` is called before state is saved and before a summary or a checkpoint is
    delivered. It reports a batch that has finished but whose native event has not reached the adapter.
    """

    def __init__(
        self,
        life: Life,
        live: Live,
        parts: Parts,
        *,
        log_every: int,
        sync_every: int,
        average: bool,
        catch_up: Callable[[], None] | None,
    ) -> None:
        self.run = life.run
        self._life, self._live, self._parts = life, live, parts
        self._counters, self._agreement = life.counters, life.agreement
        self._queue, self._failures, self._requests = live.queue, live.queue.failures, live.requests
        self._plain = PlainLoop(life.run, life.counters)
        self._updates = Updates(life.counters, live.requests, live.queue, life.agreement)
        self._losses = UnloggedLosses(live.queue)
        self._average = Averager() if average else None
        self._metrics_wanted = average or live.queue.metrics_heard  # every rank takes part in an average
        self._log_every, self._sync_every = log_every, sync_every
        self._send_iteration_end = live.queue.dispatcher.channels["on_iteration_end"].send
        self._adapter_catch_up = catch_up
        self._named: object = None  # keeps alive what `run` holds weakly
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

        In an epoch entered halfway, a list skips the batches that are done, other data with a length
        ends that many batches early, and data without one is read as it comes.
        """
        self._catch_up()
        yield from self._plain.iterations(self, batches)

    # What any loop reports

    def log_metrics(
        self, metrics: Mapping[str, Any], stage: str = "train", scope: Scope | None = None
    ) -> None:
        """Deliver metrics. By default, `train` metrics in the body of `iterations` are the batch's."""
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(f'metrics must be a mapping like {{"loss": loss}}, not {type(metrics).__name__}')
        counters, queue = self._counters, self._queue
        if scope is None:
            scope = "batch" if counters.phase is IN_BATCH and stage == "train" else "summary"
        if scope == "summary" or queue.busy or get_ident() != queue.thread:
            self._log_summary(metrics, stage)
            return
        if scope != "batch":
            raise ValueError(f"scope must be 'batch' or 'summary', not {scope!r}")
        if counters.phase is OUTSIDE:
            raise self._misuse("batch metrics need an epoch: call start_epoch() first")
        if stage != "train":
            check_stage(stage)
        counters.iteration = iteration = counters.progress.iteration + 1
        if self._metrics_wanted and not iteration % self._log_every:
            values = self._losses.release(metrics) if self._losses.held else queue.convert(metrics)
            if values := self._average(values) if self._average else values:
                queue.send("on_metrics", values, stage, scope, iteration, counters.epoch)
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
        self._require_start()
        self._catch_up()
        self._queue.post_checkpoint(AwaitedCheckpoint(os.fspath(path), written))

    def evaluation(self, stage: str = "val") -> Evaluation:
        """An evaluation, to enter before its batches and to leave after logging its metrics."""
        check_stage(stage)
        return Evaluation(stage, self._counters, self._queue, self._before_evaluation)

    def gradients_ready(self, optimizer: Any = None) -> None:
        """Deliver `on_gradients` now, for one optimizer or all: after `unscale_`, and before you clip.

        Without this call, the hook fires inside `optimizer.step()`.
        """
        if self._updates.heard and self.run.optimizers:
            self._updates.gradients_ready(optimizer)

    def should_save(self) -> bool:
        """Whether to save a checkpoint now, since a plugin has requested one. Ask after each update."""
        may_be_due = self._requests.checkpoint_after is not None or self._agreement.shared
        return may_be_due and self._agreement.take_checkpoint()

    # What an adapter reports

    def hears(self, hook: str) -> bool:
        """Whether any plugin on this rank has a hook, such as `"on_batch"`. If not, spare the work."""
        return self._queue.hears(hook)

    def name_parts(self, model: Any = None, optimizers: Any = (), scaler: Any = None) -> None:
        """Name the model, its optimizers and their GradScaler: before `start`, and when they are replaced."""
        self._named = model, self._parts.name(model, optimizers, scaler), scaler
        if self._queue.state is State.OPEN:
            self._watch_optimizers()

    @property
    def wants_batch_metrics(self) -> bool:
        """Whether the metrics of the batch now in progress are of use. If not, spare the work."""
        is_delivered = self._metrics_wanted and not (self._counters.progress.iteration + 1) % self._log_every
        return is_delivered or self._losses.heard

    def start(
        self, *, iteration: int | None = None, epoch: int = 0, params: object = None, step: int | None = None
    ) -> None:
        """Deliver `on_run_start` and `on_params`. If a plugin cannot start, end the run and raise.

        `iteration`, `epoch` and `step` are the framework's own counts of what is done. Without them, training
        starts from the restored state or from zero, and a validation or a test keeps the last counters.
        """
        counts = Counts(iteration, epoch, step, counts_steps=step is not None or bool(self.run.optimizers))
        self._life.start(counts, params, self._duties())
        self._watch_optimizers()
        self._outer_exception = sys.exception()

    def start_epoch(self, epoch: int | None = None) -> None:
        """Enter the given epoch, counted from 1, or else the next. An epoch still open is ended first."""
        if not self._queue.idle or self.run.kind != "fit":
            raise self._misuse("only a run of kind 'fit' has epochs, and only its own loop may start them")
        if epoch is not None and epoch < 1:
            raise ValueError(f"epochs count from 1, so epoch {epoch} cannot start")
        self.end_epoch()
        self._counters.enter_epoch(epoch)
        self._queue.deliver("on_epoch_start", self._counters.epoch)

    def report_wait(self, seconds: float) -> None:
        """Deliver `on_data_wait`, with the time that fetching training data has just taken."""
        if self._queue.idle:
            self._queue.deliver("on_data_wait", seconds)

    def report_loss(self, loss: Any) -> None:
        """Show guards the loss of the batch in progress, where the framework logs only a mean."""
        if self._losses.heard:
            self._losses.hold({"loss": loss}, self._counters.progress.iteration + 1)

    def report_step(self) -> None:
        """Count an update by an optimizer that cannot be named. It needs `start(step=...)`."""
        self._counters.count_step()

    def report_batch(self, batch: Any, output: Any = None) -> None:
        """Deliver `on_batch` for the training batch that is about to end."""
        progress = self._counters.progress
        if self._counters.phase is OUTSIDE or not self._queue.idle:
            raise self._misuse("a training batch needs an epoch, and cannot be reported inside a hook")
        index = progress.iteration + 1 - progress.epoch_start_iteration
        self._queue.deliver_at(progress.iteration + 1, "on_batch", batch, output, "train", index)

    def end_iteration(self) -> bool:
        """Count one finished training batch. False means that neither a stop nor a checkpoint is due."""
        counters, queue, failures, run = self._counters, self._queue, self._failures, self.run
        if counters.phase is OUTSIDE or queue.busy:
            raise self._misuse("an iteration needs an epoch, and cannot end inside a hook")
        progress, shared = counters.progress, self._agreement.shared
        counters.iteration = progress.iteration = iteration = progress.iteration + 1
        counters.phase = IN_EPOCH
        if shared and not iteration % self._sync_every:
            self._agreement.due = True
        # `queue.deliver`, written out: this is the hot path.
        queue.busy = True
        try:
            self._send_iteration_end(run, iteration, progress.epoch)
        finally:
            queue.busy = False
        if queue.outbox or queue.unwritten or failures.fatal is not None:
            queue.flush()
        is_asked = run.stop_reason is not None or self._requests.checkpoint_after is not None
        return shared or is_asked or failures.raised is not None

    def end_epoch(self) -> None:
        """Leave the open epoch, if there is one."""
        self._leave_epoch(finished=not self._agreement.stopping)
        self._agreement.due = self._agreement.shared

    def should_stop(self, *, sync: bool = False) -> bool:
        """Whether training must end now. Ranks agree in here, so all must call it at the same places.

        With `sync` they agree at once, as they should before a checkpoint replaces an older one.
        """
        agreement = self._agreement
        if sync:
            self._release_losses()
        if agreement.shared and (sync or agreement.due):
            if sync:
                self._catch_up()
            agreement.reach()
        return (self.run.stop_reason is not None and agreement.stopping) or self._failures.raised is not None

    def end(self, status: Status | None = None, error: BaseException | None = None) -> None:
        """End the run, once. Without `status` it follows from `error` and from any `run.stop()`.

        With an `error` this raises nothing of its own, so that the user's exception arrives unchanged.
        A run that fails before its start is started first, so that plugins hear of it.
        """
        self._life.end(status, error, self._duties())

    def _log_summary(self, metrics: Mapping[str, Any], stage: str) -> None:
        counters = self._counters
        self._require_start()
        if not (counters.phase is IN_BATCH and stage == "system"):  # a measurement says nothing of the step
            self._catch_up()
        if self._queue.idle and stage != "system":
            if self._losses.held and metrics:
                metrics = self._losses.release(metrics)
            if counters.phase is READ and counters.progress.epoch_finished and stage != "train":
                counters.phase = VALIDATED
        self._queue.post_metrics(metrics, stage)

    def _log_artifact(self, kind: ArtifactKind, name: str, value: Any, stage: str | None) -> None:
        self._require_start()
        getattr(self.run, f"log_{kind}")(name, value, stage)

    def _release_losses(self) -> None:
        if self._losses.held and self._queue.idle:
            self._losses.release({})

    def _watch_optimizers(self) -> None:
        if self.run.kind == "fit":
            self._updates.watch(self.run.optimizers, self.run.scaler)
            if self._updates.heard and not self.run.optimizers:
                log.warning(f"on_gradients and on_update will not fire without the optimizers: {HOW_TO_NAME}")

    def _before_evaluation(self) -> None:
        self._require_start()
        self._catch_up()

    def _leave_epoch(self, *, finished: bool) -> None:
        counters = self._counters
        if counters.phase is not OUTSIDE:
            self._catch_up()
            self._release_losses()
            self._queue.flush()
            counters.leave_epoch(finished=finished)
            # An update after the epoch's last batch belongs to that batch.
            counters.updated_at = min(counters.updated_at, counters.iteration)
            self._queue.deliver("on_epoch_end", counters.epoch, counters.iteration)

    def _duties(self) -> Duties:
        return Duties(self._before_save, self._wind_down, self._let_go)

    def _before_save(self) -> None:
        self._catch_up()
        self._release_losses()
        # After its validation, a plain loop's epoch has nothing left to report.
        if self._counters.phase is VALIDATED and self._queue.idle and not self._counters.stages:
            self._leave_epoch(finished=True)
        self._counters.settle_steps()

    def _wind_down(self) -> None:
        self._leave_epoch(finished=False)
        self._catch_up()
        self._queue.flush()
        if self._agreement.checkpoint_overdue:
            log.warning("a plugin requested a checkpoint, but the loop never asked loop.should_save()")

    def _let_go(self) -> None:
        self._updates.watch((), None)
        self._adapter_catch_up = self._outer_exception = self._live.reading = None  # they lead to the trainer
        end_evaluations(self._counters.stages, self._queue)
        self._live.artifacts.wait()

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
        elif self._counters.phase is IN_BATCH and sys.exception() is self._outer_exception:
            self._plain.report_batch(self)
            self.end_iteration()

    def _require_start(self) -> None:
        if self._queue.state is State.NEW:
            raise self._misuse()

    def _misuse(self, otherwise: str = "") -> RuntimeError:
        by_state = {
            State.NEW: "this run has not started: use `with hooks.loop() as loop:`, or call start()",
            State.CLOSED: "this run has ended: make a new one with hooks.loop()",
        }
        return RuntimeError(by_state.get(self._queue.state, otherwise))
