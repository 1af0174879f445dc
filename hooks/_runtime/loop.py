"""`Loop`: what a training loop, or an adapter in its place, reports a run to."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

from ..specs import Scope, Status
from .counters import IN_BATCH, IN_EPOCH, OUTSIDE, VALIDATED
from .life import Life
from .plain import PlainLoop
from .queue import State

T = TypeVar("T")


class Loop:
    """One run, made by `hooks.loop()`.

    A plain loop uses `with`, `epochs`, `iterations` and the `log_*` methods. An adapter calls `start`,
    `start_epoch`, `end_iteration`, `end_epoch` and `end` itself, and asks `should_stop` after each.

    An adapter's `catch_up` is called before state is saved and before a summary or a checkpoint is
    delivered. It reports a batch that has finished but whose native event has not reached the adapter.
    """

    def __init__(
        self, life: Life, *, log_every: int, sync_every: int, catch_up: Callable[[], None] | None
    ) -> None:
        self.run = life.run
        self._life, self._counters, self._queue, self._agreement = (
            life,
            life.counters,
            life.queue,
            life.agreement,
        )
        self._failures = life.queue.failures
        self._plain = PlainLoop(life.counters)
        self._log_every, self._sync_every = log_every, sync_every
        self._send_iteration_end = life.queue.dispatcher.channels["on_iteration_end"].send
        self._adapter_catch_up = catch_up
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
        if scope == "summary" or queue.busy:
            self._log_summary(metrics, stage)
        elif scope != "batch":
            raise ValueError(f"scope must be 'batch' or 'summary', not {scope!r}")
        elif counters.phase is OUTSIDE:
            raise self._misuse("batch metrics need an epoch: call start_epoch() first")
        elif self.wants_batch_metrics and (values := queue.convert(metrics)):
            counters.iteration = counters.progress.iteration + 1
            queue.deliver("on_metrics", values, stage, scope, counters.iteration, counters.epoch)

    def log_params(self, params: object) -> None:
        """Deliver params: a mapping, an argparse Namespace or a dataclass."""
        self._require_start()
        self._queue.post_params(params)

    def log_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Deliver `on_checkpoint` now or, if the file is still being written, once it exists."""
        self._require_start()
        self._catch_up()
        self._queue.post_checkpoint(os.fspath(path))

    # What an adapter reports

    @property
    def wants_batch_metrics(self) -> bool:
        """Whether the metrics of the batch now in progress get delivered. If not, spare the work."""
        return self._queue.metrics_heard and not (self._counters.progress.iteration + 1) % self._log_every

    def start(self, *, iteration: int | None = None, epoch: int = 0, params: object = None) -> None:
        """Deliver `on_run_start` and `on_params`. If a plugin cannot start, end the run and raise.

        `iteration` and `epoch` are the framework's own counts of what is done. Without them, training starts
        from the restored state or else from zero, and a validation or a test keeps the last counters.
        """
        self._life.start(iteration, epoch, params, self._before_save)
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

    def end_iteration(self) -> None:
        """Count one finished training batch."""
        counters, queue = self._counters, self._queue
        if counters.phase is OUTSIDE or queue.busy:
            raise self._misuse("an iteration needs an epoch, and cannot end inside a hook")
        progress = counters.progress
        counters.iteration = progress.iteration = iteration = progress.iteration + 1
        counters.phase = IN_EPOCH
        if self._agreement.shared and not iteration % self._sync_every:
            self._agreement.due = True
        # `queue.deliver`, written out: this is the hot path.
        queue.busy = True
        try:
            self._send_iteration_end(self.run, iteration, progress.epoch)
        finally:
            queue.busy = False
        if queue.outbox or queue.unwritten or self._failures.fatal is not None:
            queue.flush()

    def end_epoch(self) -> None:
        """Leave the open epoch, if there is one."""
        self._leave_epoch(finished=not self._agreement.stopping)
        self._agreement.due = self._agreement.shared

    def should_stop(self, *, sync: bool = False) -> bool:
        """Whether training must end now. Ranks agree in here, so all must call it at the same places.

        With `sync` they agree at once, as they should before a checkpoint replaces an older one.
        """
        agreement = self._agreement
        if not agreement.shared:
            return self.run.stop_reason is not None or self._failures.raised is not None
        if sync:
            self._catch_up()
        if sync or agreement.due:
            agreement.reach()
        return agreement.stopping or self._failures.raised is not None

    def end(self, status: Status | None = None, error: BaseException | None = None) -> None:
        """End the run, once. Without `status` it follows from `error` and from any `run.stop()`.

        With an `error` this raises nothing of its own, so that the user's exception arrives unchanged.
        A run that fails before its start is started first, so that plugins hear of it.
        """
        try:
            self._life.end(status, error, self._wind_down)
        finally:
            if self._queue.state is State.CLOSED:  # both lead to the trainer
                self._adapter_catch_up = self._outer_exception = None

    def _log_summary(self, metrics: Mapping[str, Any], stage: str) -> None:
        counters = self._counters
        self._require_start()
        if not (counters.phase is IN_BATCH and stage == "system"):  # a measurement says nothing of the step
            self._catch_up()
        if (
            counters.phase is IN_EPOCH
            and counters.progress.epoch_finished
            and stage not in ("train", "system")
        ):
            counters.phase = VALIDATED
        self._queue.post_metrics(metrics, stage)

    def _leave_epoch(self, *, finished: bool) -> None:
        counters = self._counters
        if counters.phase is not OUTSIDE:
            self._catch_up()
            self._queue.flush()
            counters.leave_epoch(finished=finished)
            self._queue.deliver("on_epoch_end", counters.epoch, counters.iteration)

    def _wind_down(self) -> None:
        self._leave_epoch(finished=False)
        self._catch_up()
        self._queue.flush()

    def _before_save(self) -> None:
        self._catch_up()
        if self._counters.phase is VALIDATED and self._queue.idle:  # the epoch has nothing left to report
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
        elif self._counters.phase is IN_BATCH and sys.exception() is self._outer_exception:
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
