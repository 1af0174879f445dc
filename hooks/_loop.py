"""`Loop`: the one state machine that counts, orders and delivers a run's events."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_args

from . import _ranks
from ._courier import Courier
from ._dispatch import Dispatcher
from ._errors import ConfigError, suggest
from ._logging import get_logger
from ._metrics import ReadOnly
from ._params import flatten_params
from ._run import Run
from ._state import Progress
from .specs import Kind, Scope, Status

if TYPE_CHECKING:
    from ._manager import Hooks

log = get_logger("trainhooks")
T = TypeVar("T")


class Loop:
    """One run, made by `hooks.loop()`.

    A plain loop uses `with`, `epochs`, `iterations` and the `log_*` methods. An adapter calls `start`,
    `start_epoch`, `end_iteration`, `end_epoch` and `end` itself, and asks `should_stop` after each.

    An adapter's `catch_up` is called before state is saved and before a summary or a checkpoint is
    delivered. It reports a batch that has finished but whose native event has not reached the adapter.
    """

    def __init__(
        self,
        hooks: Hooks,
        kind: Kind,
        framework: str,
        native: object,
        rank: int | None,
        world_size: int | None,
        catch_up: Callable[[], None] | None,
    ) -> None:
        if kind not in get_args(Kind):
            raise ConfigError(f"there is no kind of run {kind!r}. {suggest(str(kind), get_args(Kind))}")
        detected = _ranks.detect()
        self.run = run = Run(
            id=os.urandom(16).hex(),
            kind=kind,
            framework=framework,
            rank=detected[0] if rank is None else rank,
            world_size=detected[1] if world_size is None else world_size,
        )
        # Only training is sure to run on every rank.
        self._synced = kind == "fit" and _ranks.can_exchange(run.world_size)
        self._sync_due = self._stop_agreed = False
        dispatcher = Dispatcher(hooks._manager, rank=run.rank, strict=hooks._strict)
        self._courier = Courier(run, dispatcher, hooks._convert, defer_errors=self._synced)
        run._bind(self._courier, native)
        self._hooks = hooks
        self._failures = dispatcher.failures
        self._channels = dispatcher.channels
        self._send_iteration_end = self._channels["on_iteration_end"].send
        self._adapter_catch_up = catch_up
        self._progress = hooks._progress
        self._started = self._in_epoch = False
        self._last_epoch_entered = 0
        # The state of `epochs` and `iterations`.
        self._in_batch = self._in_own_epoch = self._validated = self._left_early = False
        self._batches_to_skip = 0
        self._outer_exception: BaseException | None = None

    # A plain loop

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end("stopped" if self._left_early and error is None else None, error)

    def epochs(self, count: int) -> Iterator[int]:
        """Yield epoch numbers up to `count`, from where a restored state left off, until a stop."""
        self._left_early = True
        while not self.should_stop() and self._next_epoch() <= count:
            self.start_epoch()
            yield self._progress.epoch
            self.end_epoch()
        self._left_early = False

    def iterations(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield one epoch's batches, and count each one when the loop's body has finished with it.

        In an epoch entered halfway, a list skips the batches that are done, other data with a length
        ends that many batches early, and data without one is read as it comes.
        """
        self._catch_up()
        if self._in_own_epoch:  # left with a `break`
            self.end_epoch()
        if own_epoch := not self._in_epoch:
            if self.should_stop():
                return
            self.start_epoch()
            self._in_own_epoch = True
        progress = self._progress
        batches, count = _remainder(batches, self._batches_to_skip)
        last = None if count is None else progress.iteration + count
        self._batches_to_skip, progress.epoch_finished = 0, False
        if not self.should_stop():
            for batch in batches:
                self._in_batch = True
                yield batch
                if self._in_batch:
                    self.end_iteration()
                if self.should_stop():
                    progress.epoch_finished = progress.iteration == last
                    break
            else:
                progress.epoch_finished = True
        if own_epoch:
            self.end_epoch()

    # What any loop reports

    def log_metrics(
        self, metrics: Mapping[str, Any], stage: str = "train", scope: Scope | None = None
    ) -> None:
        """Deliver metrics. By default, `train` metrics in the body of `iterations` are the batch's."""
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(f'metrics must be a mapping like {{"loss": loss}}, not {type(metrics).__name__}')
        if scope is None:
            scope = "batch" if self._in_batch and stage == "train" else "summary"
        courier = self._courier
        if scope == "summary" or courier.busy:
            if not (self._in_batch and stage == "system"):  # a measurement says nothing about the step
                self._before_note()
            self._validated |= (
                self._in_epoch and self._progress.epoch_finished and stage not in ("train", "system")
            )
            courier.post_metrics(metrics, stage)
        elif scope != "batch":
            raise ValueError(f"scope must be 'batch' or 'summary', not {scope!r}")
        elif not self._in_epoch:
            raise self._misuse("batch metrics need an epoch: call start_epoch() first")
        elif self.wants_batch_metrics and (values := courier.convert(metrics)):
            run = self.run
            run._iteration = self._progress.iteration + 1
            courier.deliver(
                self._channels["on_metrics"].send, values, stage, scope, run._iteration, run._epoch
            )

    def log_params(self, params: object) -> None:
        """Deliver params: a mapping, an argparse Namespace or a dataclass."""
        if not self._started:
            raise self._misuse()
        self._courier.post_params(params)

    def log_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Deliver `on_checkpoint` now or, if the file is still being written, once it exists."""
        self._before_note()
        self._courier.post_checkpoint(os.fspath(path))

    # What an adapter reports

    @property
    def wants_batch_metrics(self) -> bool:
        """Whether the metrics of the batch now in progress get delivered. If not, spare the work."""
        return self._courier.metrics_heard and not (self._progress.iteration + 1) % self._hooks._log_every

    def start(self, *, iteration: int | None = None, epoch: int = 0, params: object = None) -> None:
        """Deliver `on_run_start` and `on_params`. If a plugin cannot start, end the run and raise.

        `iteration` and `epoch` are the framework's own counts of what is done. Without them, training starts
        from the restored state or else from zero, and a validation or a test keeps the last counters.
        """
        hooks, run = self._hooks, self.run
        if self._started:
            raise RuntimeError("a loop serves one run: make a new one with hooks.loop()")
        if hooks._running:
            raise RuntimeError("these hooks are already in a run: end it first, or use a second Hooks")
        if run.kind == "fit" and not hooks._restored:
            hooks._progress = Progress()
        if iteration is not None and iteration != hooks._progress.iteration:
            hooks._progress, hooks._restored = Progress(iteration, epoch, iteration), False
        self._progress = progress = hooks._progress
        run._iteration, run._epoch = progress.iteration, progress.epoch
        run.resumed = hooks._restored or (run.kind == "fit" and progress.iteration > 0)
        if run.resumed and not (hooks._restored or hooks._stats) and run.rank == 0:
            _warn_of_missing_state(hooks)
        if self._synced:
            run.id = _ranks.exchange(run.id)[0]
        hooks._running = self
        hooks._restored &= run.kind != "fit"  # a validation may come between the load and the training
        self._started, self._outer_exception = True, sys.exception()
        try:
            self._courier.start_plugins()
            self._agree()
            self._courier.open(ReadOnly({**_framework_params(params), **hooks._params}))
            self._agree()
        except BaseException as error:
            self.end(error=error)
            raise

    def start_epoch(self, epoch: int | None = None) -> None:
        """Enter the given epoch, counted from 1, or else the next. An epoch still open is ended first."""
        if not self._courier.idle or self.run.kind != "fit":
            raise self._misuse("only a run of kind 'fit' has epochs, and only its own loop may start them")
        if epoch is not None and epoch < 1:
            raise ValueError(f"epochs count from 1, so epoch {epoch} cannot start")
        self.end_epoch()
        progress = self._progress
        # A framework may start over in mid-run, but a chart's axis must not.
        epoch = self._next_epoch() if epoch is None else max(epoch, self._last_epoch_entered + 1)
        if epoch != progress.epoch:
            progress.epoch_start_iteration = progress.iteration
        self._batches_to_skip = progress.iteration - progress.epoch_start_iteration
        self.run._epoch = self._last_epoch_entered = progress.epoch = epoch
        progress.epoch_finished, self._in_epoch = False, True
        self._courier.deliver(self._channels["on_epoch_start"].send, epoch)

    def end_iteration(self) -> None:
        """Count one finished training batch."""
        progress, run, courier = self._progress, self.run, self._courier
        if not self._in_epoch or courier.busy:
            raise self._misuse("an iteration needs an epoch, and cannot end inside a hook")
        run._iteration = progress.iteration = iteration = progress.iteration + 1
        self._in_batch = False
        if self._synced and not iteration % self._hooks._sync_every:
            self._sync_due = True
        # `courier.deliver`, written out: this is the hot path.
        courier.busy = True
        try:
            self._send_iteration_end(run, iteration, progress.epoch)
        finally:
            courier.busy = False
        if courier.outbox or courier.unwritten or self._failures.fatal is not None:
            courier.flush()

    def end_epoch(self) -> None:
        """Leave the open epoch, if there is one."""
        stopping = self._stop_agreed if self._synced else self.run.stop_reason is not None
        self._leave_epoch(finished=not stopping)
        self._sync_due = self._synced

    def should_stop(self, *, sync: bool = False) -> bool:
        """Whether training must end now. Ranks agree in here, so all must call it at the same places.

        With `sync` they agree at once, as they should before a checkpoint replaces an older one.
        """
        if not self._synced:
            return self.run.stop_reason is not None or self._failures.raised is not None
        if sync:
            self._catch_up()
        if sync or self._sync_due:
            self._agree()
        return self._stop_agreed or self._failures.raised is not None

    def end(self, status: Status | None = None, error: BaseException | None = None) -> None:
        """End the run, once. Without `status` it follows from `error` and from any `run.stop()`.

        With an `error` this raises nothing of its own, so that the user's exception arrives unchanged.
        A run that fails before its start is started first, so that plugins hear of it.
        """
        if status is not None and status not in get_args(Status):
            raise ValueError(f"there is no status {status!r}. {suggest(str(status), get_args(Status))}")
        if error is not None and not self._started:
            self._synced = self._courier.defer_errors = False  # the other ranks are elsewhere
            with contextlib.suppress(Exception):
                self.start()
        if self._courier.closed or not self._started:
            return
        if error is None and self._failures.raised is not None:  # the user's handler swallowed it
            status, error = None, self._failures.raised
        if error is not None or status in ("failed", "interrupted"):
            self._finish(status or ("failed" if isinstance(error, Exception) else "interrupted"), error)
            return
        try:
            self._leave_epoch(finished=False)
            self._catch_up()
            self._courier.flush()
            self._agree()
        except BaseException as late:
            self.end(error=late)
            raise
        self._finish("stopped" if self.should_stop() else status or "completed", None)
        self._failures.raise_fatal()

    def _next_epoch(self) -> int:
        progress = self._progress
        entered_halfway = not (progress.epoch_finished or self._last_epoch_entered)
        return progress.epoch if entered_halfway else progress.epoch + 1

    def _leave_epoch(self, *, finished: bool) -> None:
        if self._in_epoch:
            self._catch_up()
            self._courier.flush()
            progress = self._progress
            progress.epoch_finished |= finished
            self.run._iteration = progress.iteration
            self._in_epoch = self._in_batch = self._in_own_epoch = self._validated = False
            self._courier.deliver(self._channels["on_epoch_end"].send, progress.epoch, progress.iteration)

    def _before_save(self) -> None:
        """Deliver what is due, so that the saved state of every plugin includes it."""
        self._catch_up()
        if self._validated and self._courier.idle:  # a plain loop's epoch has nothing left to report
            self._leave_epoch(finished=True)

    def _before_note(self) -> None:
        if not self._started:
            raise self._misuse()
        self._catch_up()

    def _catch_up(self) -> None:
        if not self._courier.idle:
            return
        if catch_up := self._adapter_catch_up:
            self._adapter_catch_up = None  # it logs, which would call it again
            try:
                catch_up()
            finally:
                self._adapter_catch_up = catch_up
        # Inside an exception handler, the batch is the one that failed.
        elif self._in_batch and sys.exception() is self._outer_exception:
            self.end_iteration()

    def _agree(self) -> None:
        self._sync_due = False
        if not self._synced:
            self._failures.raise_fatal()
        elif (reason := _ranks.agree(self._failures, self.run.stop_reason)) is not None:
            self.run.stop_reason, self._stop_agreed = reason, True

    def _finish(self, status: Status, error: BaseException | None) -> None:
        self._in_epoch = self._in_batch = False
        self._adapter_catch_up = self._outer_exception = None
        self.run._iteration = self._progress.iteration
        dispatcher = self._courier.dispatcher
        try:
            self._courier.close(status, error)
        finally:
            self._hooks._running, self._hooks._stats = None, dispatcher.stats()
            self._failures.raised = None
            if error is not None:
                self._failures.fatal = None  # its traceback would keep the trainer alive
        dispatcher.log_summary(costs=self.run.rank == 0)

    def _misuse(self, otherwise: str = "") -> RuntimeError:
        if not self._started:
            return RuntimeError("this run has not started: use `with hooks.loop() as loop:`, or call start()")
        if self._courier.closed:
            return RuntimeError("this run has ended: make a new one with hooks.loop()")
        return RuntimeError(otherwise)


def _warn_of_missing_state(hooks: Hooks) -> None:
    if names := [name for name, plugin in hooks._plugins.items() if hasattr(plugin, "state_dict")]:
        log.warning(
            "training resumes, but the state of the hooks was not loaded", starting_afresh=",".join(names)
        )


def _framework_params(params: object) -> Mapping[str, Any]:
    try:
        return flatten_params({} if params is None else params)
    except Exception as error:  # the user did not ask for these, so they must not end the run
        log.warning("the framework's hyperparameters are left out", reason=str(error))
        return {}


def _remainder(batches: Iterable[T], done: int) -> tuple[Iterable[T], int | None]:
    """What is left of an epoch's data after `done` batches, and how many that is if known."""
    try:
        left = max(len(batches) - done, 0) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over data of unknown length
        left = None
    if not done or left is None:
        return batches, left
    # Anything but a sequence may have found its own place, as our streams do.
    return islice(batches, done, None) if isinstance(batches, Sequence) else islice(batches, left), left
