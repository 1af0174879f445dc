"""`Loop`: the one state machine that counts, orders and delivers a run's events."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from threading import get_ident
from typing import TYPE_CHECKING, Any, Self, TypeVar, get_args

from . import _ranks
from ._dispatch import Dispatcher
from ._errors import ConfigError, PluginError, describe, suggest
from ._logging import get_logger
from ._metrics import ReadOnly
from ._params import flatten_params
from ._run import Run
from ._secrets import redact
from ._state import Progress
from .specs import Kind, Scope, Status

if TYPE_CHECKING:
    from ._manager import Hooks

# How many times plugins may answer one another after one event, and how much they may say in answer.
MAX_ECHO_ROUNDS = 8
MAX_ECHOES = 10_000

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
        self.run = Run(
            id=os.urandom(16).hex(),
            kind=kind,
            framework=framework,
            rank=detected[0] if rank is None else rank,
            world_size=detected[1] if world_size is None else world_size,
        )
        self.run._bind(self, native)
        self._hooks = hooks
        self._adapter_catch_up = catch_up
        self._dispatcher = Dispatcher(hooks._manager, rank=self.run.rank, strict=hooks._strict)
        self._failures = self._dispatcher.failures
        self._channels = self._dispatcher.channels
        self._send_iteration_end = self._channels["on_iteration_end"].send
        self._send_metrics = self._channels["on_metrics"].send
        self._metrics_heard = bool(self._channels["on_metrics"].targets)
        self._log_every = hooks._log_every
        self._progress = hooks._progress
        self._started = self._ended = self._in_epoch = self._delivering = False
        self._outbox: deque[tuple[str, tuple[Any, ...]]] = deque()
        self._unwritten: list[str] = []
        self._warned: set[str] = set()
        self._thread = get_ident()
        # Only training is sure to run on every rank.
        self._synced = kind == "fit" and _ranks.can_exchange(self.run.world_size)
        self._sync_due = self._stop_agreed = False
        # The state of `epochs` and `iterations`.
        self._in_batch = self._left_early = False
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
        own_epoch = not self._in_epoch
        if own_epoch:
            if self.should_stop():
                return
            self.start_epoch()
        progress = self._progress
        done = max(self._first_iteration - progress.epoch_start_iteration, 0)
        if progress.iteration > self._first_iteration:
            done = 0
        left = len_or_none(batches)
        if left is not None:
            left = max(left - done, 0)
            if done:
                batches = (
                    islice(batches, done, None) if isinstance(batches, Sequence) else islice(batches, left)
                )
        goal = None if left is None else progress.iteration + left
        progress.epoch_finished = False
        if not self.should_stop():
            for batch in batches:
                self._in_batch = True
                yield batch
                if self._in_batch:
                    self.end_iteration()
                if self.should_stop():
                    progress.epoch_finished = progress.iteration == goal
                    break
            else:
                progress.epoch_finished = True
        if own_epoch:
            self.end_epoch()

    # What any loop reports

    def log_metrics(
        self, metrics: Mapping[str, Any], stage: str = "train", scope: Scope | None = None
    ) -> None:
        """Deliver metrics. Training metrics in the body of `iterations` are the batch's; others are summaries."""
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(f'metrics must be a mapping like {{"loss": loss}}, not {type(metrics).__name__}')
        if scope is None:
            scope = "batch" if self._in_batch and stage == "train" else "summary"
        if scope == "summary" or self._delivering:
            self._catch_up()
            self._post_metrics(metrics, stage)
        elif scope != "batch":
            raise ValueError(f"scope must be 'batch' or 'summary', not {scope!r}")
        elif not self._in_epoch:
            raise self._misuse("batch metrics need an epoch: call start_epoch() first")
        elif self.wants_batch_metrics and (values := self._hooks._convert(metrics)):
            progress = self._progress
            self._deliver(self._send_metrics, values, stage, "batch", progress.iteration + 1, progress.epoch)

    def log_params(self, params: object) -> None:
        """Deliver params: a mapping, an argparse Namespace or a dataclass."""
        if flat := flatten_params(params):
            self._post("on_params", flat)

    def log_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Deliver `on_checkpoint` now or, if the file is still being written, as soon as it exists."""
        self._catch_up()
        self._unwritten.append(os.fspath(path))
        self._announce_checkpoints()

    # What an adapter reports

    @property
    def wants_batch_metrics(self) -> bool:
        """Whether the batch now in progress is one whose metrics get delivered. If not, spare the work."""
        return self._metrics_heard and not (self._progress.iteration + 1) % self._log_every

    def start(self, *, iteration: int | None = None, epoch: int | None = None, params: object = None) -> None:
        """Deliver `on_run_start` and `on_params`. If a plugin cannot start, end the run and raise.

        `iteration` and `epoch` are the framework's own counts of what is done. Without them, training starts
        from the restored state or else from zero, and a validation or a test keeps the last counters.
        """
        hooks, run = self._hooks, self.run
        if self._started or hooks._running:
            raise RuntimeError("these hooks are already in a run, or this loop was used: one run at a time")
        merged = ReadOnly({**flatten_params({} if params is None else params), **hooks._params})
        if run.kind == "fit" and not hooks._restored:
            hooks._progress = Progress()
        if iteration is not None and iteration != hooks._progress.iteration:
            hooks._progress = Progress(iteration, epoch or 0, iteration)
        self._progress = progress = hooks._progress
        self._first_iteration = run._iteration = progress.iteration
        run._epoch = progress.epoch
        run.resumed = hooks._restored or (run.kind == "fit" and progress.iteration > 0)
        if self._synced:
            run.id = _ranks.exchange(run.id)[0]
        hooks._running, hooks._restored = self, False
        self._started, self._thread, self._outer_exception = True, get_ident(), sys.exception()
        try:
            self._start_plugins()
            if merged:
                self._outbox.appendleft(("on_params", (merged,)))
            self._deliver(None)
            self._sync_due = self._synced
            self.should_stop()
        except BaseException as error:
            self.end(error=error)
            raise

    def start_epoch(self, epoch: int | None = None) -> None:
        """Enter the given epoch, counted from 1, or else the next. An epoch still open is ended first."""
        if not self._started or self._ended or self.run.kind != "fit":
            raise self._misuse("only a run of kind 'fit' has epochs")
        self.end_epoch()
        progress = self._progress
        epoch = self._next_epoch() if epoch is None else epoch
        if epoch != progress.epoch:
            progress.epoch_start_iteration = progress.iteration
        self.run._epoch = progress.epoch = epoch
        progress.epoch_finished, self._in_epoch = False, True
        self._deliver(self._channels["on_epoch_start"].send, epoch)

    def end_iteration(self) -> None:
        """Count one finished training batch."""
        if not self._in_epoch or self._delivering:
            raise self._misuse("an iteration needs an epoch, and cannot end inside a hook")
        progress, run = self._progress, self.run
        run._iteration = progress.iteration = iteration = progress.iteration + 1
        self._in_batch = False
        if self._synced and not iteration % self._hooks._sync_every:
            self._sync_due = True
        # `_deliver`, written out: this is the hot path.
        self._delivering = True
        try:
            self._send_iteration_end(run, iteration, progress.epoch)
        finally:
            self._delivering = False
        if self._outbox or self._unwritten or self._failures.fatal is not None:
            self._deliver(None)
            self._announce_checkpoints()

    def end_epoch(self) -> None:
        """Leave the open epoch, if there is one."""
        self._leave_epoch(finished=not self._stopping)

    def should_stop(self) -> bool:
        """Whether training must end now. Ranks agree in here, so all must call it at the same places."""
        if not self._synced:
            return self.run.stop_reason is not None
        if self._sync_due:
            self._sync()
        return self._stop_agreed

    def end(self, status: Status | None = None, error: BaseException | None = None) -> None:
        """End the run, once. Without `status` it follows from `error` and from any `run.stop()`.

        With an `error` this raises nothing of its own, so that the user's exception arrives unchanged.
        """
        if status is not None and status not in get_args(Status):
            raise ValueError(f"there is no status {status!r}. {suggest(str(status), get_args(Status))}")
        if self._ended or not self._started:
            return
        if error is not None or status in ("failed", "interrupted"):
            self._finish(status or ("failed" if isinstance(error, Exception) else "interrupted"), error)
            return
        try:
            self._catch_up()
            self._leave_epoch(finished=False)
            self._announce_checkpoints()
            self._deliver(None)
            self._sync_due = self._synced
            stopped = self.should_stop()
        except BaseException as late:
            self.end(error=late)
            raise
        if fatal := self._finish("stopped" if stopped else status or "completed", None):
            raise fatal

    # Ordering and delivery

    @property
    def _stopping(self) -> bool:
        return self._stop_agreed if self._synced else self.run.stop_reason is not None

    def _next_epoch(self) -> int:
        progress = self._progress
        return progress.epoch + 1 if progress.epoch_finished or self._in_epoch else progress.epoch

    def _leave_epoch(self, *, finished: bool) -> None:
        if self._in_epoch:
            self._catch_up()
            self._announce_checkpoints()
            progress = self._progress
            progress.epoch_finished |= finished
            self._in_epoch, self._in_batch, self._sync_due = False, False, self._synced
            self._deliver(self._channels["on_epoch_end"].send, progress.epoch, progress.iteration)

    def _catch_up(self) -> None:
        if self._delivering or self._ended or get_ident() != self._thread:
            return
        if self._adapter_catch_up:
            self._adapter_catch_up()
        # Inside an exception handler, the batch is the one that failed.
        elif self._in_batch and sys.exception() is self._outer_exception:
            self.end_iteration()

    def _start_plugins(self) -> None:
        self._delivering = True
        try:
            self._dispatcher.start(self.run)
        except Exception as error:
            self._failures.fatal = error
        finally:
            self._delivering = False
        # Before any other event, which must not reach a plugin that did not start.
        if self._synced:
            self._sync()
        elif fatal := self._failures.take():
            raise fatal

    def _deliver(self, send: Callable[..., None] | None, *arguments: Any) -> None:
        """Deliver one event, if given, and then what the plugins emitted."""
        self._delivering = True
        try:
            if send:
                send(self.run, *arguments)
            if self._outbox:
                self._drain()
        finally:
            self._delivering = False
        if self._failures.fatal is not None and not self._synced:
            raise self._failures.take()  # type: ignore[misc]

    def _drain(self) -> None:
        outbox, progress = self._outbox, self._progress
        for _ in range(MAX_ECHO_ROUNDS):
            for _ in range(len(outbox)):
                hook, arguments = outbox.popleft()
                counters = () if hook == "on_params" else (progress.iteration, progress.epoch)
                self._channels[hook].send(self.run, *arguments, *counters)
            if not outbox:
                return
            if len(outbox) > MAX_ECHOES:
                break
        outbox.clear()
        self._warn_once("plugins keep answering what plugins emit; the echo was cut off")

    def _post_metrics(self, metrics: Mapping[str, Any], stage: str) -> None:
        if not isinstance(stage, str) or not stage:
            raise TypeError(f"stage must be a name like 'val', not {stage!r}")
        if (self._metrics_heard or self._ended) and (values := self._hooks._convert(metrics)):
            self._post("on_metrics", values, stage, "summary")

    def _post(self, hook: str, *arguments: Any) -> None:
        """Deliver a note now, or after the event that is being delivered."""
        if not self._started:
            raise self._misuse("")
        if self._ended:
            self._warn_once("what is logged in or after on_run_end is dropped")
            return
        self._outbox.append((hook, arguments))
        if not self._delivering and get_ident() == self._thread:
            self._deliver(None)

    def _announce_checkpoints(self) -> None:
        for path in list(self._unwritten):
            if "://" in path or os.path.exists(path):
                self._unwritten.remove(path)
                self._post("on_checkpoint", redact(path))
        del self._unwritten[:-8]  # on a rank without the shared disk they never appear

    def _sync(self) -> None:
        self._sync_due = False
        fatal, reason = self._failures.take(), self.run.stop_reason
        failure = None if fatal is None else redact(describe(fatal))
        news = _ranks.exchange(None if fatal is None and reason is None else (failure, reason))
        if fatal is not None:
            raise fatal
        for rank, (failure, _) in news.items():
            if failure is not None:
                raise PluginError(f"a plugin failed on rank {rank}: {failure}")
        if news:
            self.run.stop_reason, self._stop_agreed = news[min(news)][1], True

    def _finish(self, status: Status, error: BaseException | None) -> BaseException | None:
        """Deliver `on_run_end`, and return a plugin's error that must not be contained."""
        self._ended = self._delivering = True
        self._in_epoch = self._in_batch = False
        self._adapter_catch_up = self._outer_exception = None
        try:
            self._failures.take()
            self._dispatcher.end(self.run, status, error)
        finally:
            self._hooks._running, self._hooks._stats = None, self._dispatcher.stats()
        if self._unwritten and self.run.rank == 0:
            log.warning("checkpoint not announced: its file never appeared", paths=self._unwritten)
        self._dispatcher.log_summary(costs=self.run.rank == 0)
        return self._failures.take()

    def _misuse(self, otherwise: str) -> RuntimeError:
        if not self._started:
            return RuntimeError("this run has not started: use `with hooks.loop() as loop:`, or call start()")
        return RuntimeError(
            "this run has ended: make a new one with hooks.loop()" if self._ended else otherwise
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)


def len_or_none(data: object) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # a DataLoader over an unsized dataset
        return None
