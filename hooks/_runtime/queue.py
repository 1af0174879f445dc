"""Keeps one run's events in order: what plugins emit waits until the current event has reached them all."""

from __future__ import annotations

import contextlib
import enum
import os
from collections import deque
from collections.abc import Iterator, Mapping
from threading import get_ident
from typing import Any, Protocol

from .._loading.registry import HOOK_ARGUMENTS
from .._values.logging import WarnOnce, get_logger
from .._values.metrics import MetricConverter
from .._values.params import flatten_params
from .._values.secrets import redact
from ..specs import Status
from .checkpoints import AwaitedCheckpoint
from .dispatch import Dispatcher

# How many times plugins may answer one another after one event, and how much one round may hold.
MAX_ECHO_ROUNDS = 8
MAX_ECHOES = 10_000
# On a rank without the shared disk, a checkpoint never appears.
_MAX_UNWRITTEN = 8

log = get_logger("trainhooks")


def check_stage(stage: object) -> None:
    if not isinstance(stage, str) or not stage:
        raise TypeError(f"stage must be a name like 'val', not {stage!r}")


class _State(Protocol):
    """What the queue needs of the run's state, which holds it."""

    iteration: int
    shared: bool


class Gate(enum.Enum):
    NEW = enum.auto()
    STARTING = enum.auto()  # notes wait until every plugin on every rank has started
    OPEN = enum.auto()
    CLOSED = enum.auto()


class EventQueue:
    """Delivers on the thread that started the run. Notes from other threads wait for the next event."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        state: _State,
        convert: MetricConverter,
        convert_batch: MetricConverter,
    ) -> None:
        self.dispatcher = dispatcher
        self.failures = dispatcher.failures
        self.convert = convert
        self.convert_batch = convert_batch
        self.metrics_heard = self.hears("on_metrics")
        self.gate = Gate.NEW
        self.busy = False
        self.outbox: deque[tuple[str, tuple[Any, ...], int]] = deque()  # hook, arguments, thread
        self.unwritten: list[AwaitedCheckpoint] = []
        self.process = os.getpid()
        self.thread = get_ident()
        self._state = state
        self._run: Any = None
        self._warn_once = WarnOnce(log)

    @property
    def idle(self) -> bool:
        """Whether the caller may have an event delivered at once."""
        return self.gate is Gate.OPEN and not self.busy and get_ident() == self.thread

    def hears(self, hook: str) -> bool:
        return bool(self.dispatcher.channels[hook].targets)

    def start_plugins(self, run: object) -> None:
        """Deliver `on_run_start`. A failure waits in the dispatcher for the ranks to agree on it."""
        self._run = run
        self.gate = Gate.STARTING
        self.thread = get_ident()
        self.process = os.getpid()
        try:
            self.dispatcher.start(run)
        except Exception as error:
            self.failures.fatal = error

    def open(self, params: Mapping[str, Any]) -> None:
        self.gate = Gate.OPEN
        if params:
            self.outbox.appendleft(("on_params", (params,), self.thread))
        self.flush()

    def send(self, hook: str, *arguments: Any) -> None:
        self.busy = True
        try:
            self.dispatcher.channels[hook].send(self._run, *arguments)
        finally:
            self.busy = False

    def deliver(self, hook: str, *arguments: Any) -> None:
        """Send an event, and then what plugins emitted in answer."""
        self.send(hook, *arguments)
        self.flush()

    def deliver_at(self, iteration: int, hook: str, *arguments: Any) -> None:
        """Deliver an event of an unfinished batch. Only plugins see its number: the user's loop must not."""
        shown = self._state.iteration
        self._state.iteration = iteration
        try:
            self.deliver(hook, *arguments)
        finally:
            self._state.iteration = shown

    @contextlib.contextmanager
    def bracket(self, start: str, end: str) -> Iterator[None]:
        """Two events around a block. The second follows the first, also after an error."""
        is_announced = self.idle
        try:
            if is_announced:
                self.deliver(start)
            yield
        finally:
            if is_announced:
                self.send(end)
        if is_announced:
            self.flush()

    def flush(self) -> None:
        """Deliver what is waiting, and raise a critical plugin's error."""
        if self.outbox or self.unwritten:
            self._drain()
        if self.failures.fatal is not None and not self._state.shared:
            self.failures.raise_fatal()

    def post_metrics(self, metrics: Mapping[str, Any], stage: str) -> None:
        check_stage(stage)
        if (self.metrics_heard or self.gate is Gate.CLOSED) and (values := self.convert(metrics)):
            self.post("on_metrics", values, stage, "summary")

    def post_params(self, params: object) -> None:
        if flat := flatten_params(params):
            self.post("on_params", flat)

    def post_checkpoint(self, checkpoint: AwaitedCheckpoint) -> None:
        self.unwritten[:] = [*self.unwritten[1 - _MAX_UNWRITTEN :], checkpoint]
        if self.idle:
            self.flush()

    def close(self, status: Status, error: BaseException | None) -> None:
        try:
            if self.gate is Gate.OPEN:
                self._drain(last=True)
        finally:
            self.gate = Gate.CLOSED
            self.dispatcher.end(self._run, status, error)
        if self.unwritten and self._run.rank == 0:
            log.warning(
                "checkpoint not announced: its file never appeared",
                paths=[one.path for one in self.unwritten],
            )

    def accepts_notes(self) -> bool:
        if self.gate is Gate.CLOSED:
            self._warn_once("what is logged in or after on_run_end is dropped")
        elif os.getpid() != self.process:
            self._warn_once("what a forked process logs into its parent's run is dropped")
        else:
            return True
        return False

    def post(self, hook: str, *arguments: Any) -> None:
        if self.accepts_notes():
            self.outbox.append((hook, arguments, get_ident()))
            if self.idle:
                self.flush()

    def _drain(self, *, last: bool = False) -> None:
        run = self._run
        outbox = self.outbox
        for checkpoint in [one for one in self.unwritten if one.exists(last_look=last)]:
            self.unwritten.remove(checkpoint)
            path = checkpoint.path
            outbox.append(("on_checkpoint", (redact(path) if "://" in path else path,), self.thread))
        self.busy = True
        try:
            for _round in range(MAX_ECHO_ROUNDS):
                for _note in range(len(outbox)):
                    hook, arguments, _ = outbox.popleft()
                    # A note ends in the counters that stand when it is delivered.
                    counters = [getattr(run, name) for name in HOOK_ARGUMENTS[hook][1 + len(arguments) :]]
                    self.dispatcher.channels[hook].send(run, *arguments, *counters)
                if not outbox:
                    return
                if len(outbox) > MAX_ECHOES:
                    break
        finally:
            self.busy = False
        # What other threads have sent meanwhile is no echo, and waits for the next event.
        waiting = [outbox.popleft() for _ in range(len(outbox))]
        kept = [note for note in waiting if note[2] != self.thread]
        outbox.extendleft(reversed(kept))
        if len(kept) < len(waiting):
            self._warn_once("plugins keep answering what plugins emit; the echo was cut off")
