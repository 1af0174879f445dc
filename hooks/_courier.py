"""Keeps one run's events in order: what plugins emit waits until the current event has reached them all."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Mapping
from threading import get_ident
from typing import TYPE_CHECKING, Any

from ._dispatch import Dispatcher
from ._logging import get_logger
from ._metrics import MetricConverter
from ._params import flatten_params
from ._secrets import redact
from .specs import Status

if TYPE_CHECKING:
    from ._run import Run

# How many times plugins may answer one another after one event, and how much one round may hold.
MAX_ECHO_ROUNDS = 8
MAX_ECHOES = 10_000
# On a rank without the shared disk, a checkpoint never appears.
_MAX_UNWRITTEN = 8

log = get_logger("trainhooks")


class Courier:
    """Delivers on the thread that started the run. Notes from other threads wait for the next event."""

    def __init__(
        self, run: Run, dispatcher: Dispatcher, convert: MetricConverter, *, defer_errors: bool
    ) -> None:
        self.run = run
        self.dispatcher = dispatcher
        self.convert = convert
        self.defer_errors = defer_errors
        self.metrics_heard = bool(dispatcher.channels["on_metrics"].targets)
        self.busy = self.closed = self._open = False
        self.outbox: deque[tuple[str, tuple[Any, ...], int]] = deque()  # hook, arguments, thread
        self.unwritten: list[str] = []
        self._thread = get_ident()
        self._warned: set[str] = set()

    @property
    def idle(self) -> bool:
        """Whether the caller may have an event delivered at once."""
        return self._open and not self.busy and get_ident() == self._thread

    def start_plugins(self) -> None:
        """Deliver `on_run_start`. A failure waits in the dispatcher for the ranks to agree on it."""
        self._thread = get_ident()
        try:
            self.dispatcher.start(self.run)
        except Exception as error:
            self.dispatcher.failures.fatal = error

    def open(self, params: Mapping[str, Any]) -> None:
        """Let events through, now that every plugin on every rank has started."""
        self._open = True
        if params:
            self.outbox.appendleft(("on_params", (params,), self._thread))
        self.flush()

    def deliver(self, send: Callable[..., None], *arguments: Any) -> None:
        self.busy = True
        try:
            send(self.run, *arguments)
        finally:
            self.busy = False
        self.flush()

    def flush(self) -> None:
        """Deliver what is waiting, and raise a critical plugin's error."""
        if self.outbox or self.unwritten:
            self._drain()
        failures = self.dispatcher.failures
        if failures.fatal is not None and not self.defer_errors:
            failures.raise_fatal()

    def post_metrics(self, metrics: Mapping[str, Any], stage: str) -> None:
        if not isinstance(stage, str) or not stage:
            raise TypeError(f"stage must be a name like 'val', not {stage!r}")
        if (self.metrics_heard or self.closed) and (values := self.convert(metrics)):
            self._post("on_metrics", values, stage, "summary")

    def post_params(self, params: object) -> None:
        if flat := flatten_params(params):
            self._post("on_params", flat)

    def post_checkpoint(self, path: str) -> None:
        self.unwritten[:] = [*self.unwritten[1 - _MAX_UNWRITTEN :], path]
        if self.idle:
            self.flush()

    def close(self, status: Status, error: BaseException | None) -> None:
        try:
            if self._open:
                self._drain()
        finally:
            self._open, self.closed = False, True
            self.dispatcher.end(self.run, status, error)
        if self.unwritten and self.run.rank == 0:
            log.warning("checkpoint not announced: its file never appeared", paths=self.unwritten)

    def _post(self, hook: str, *arguments: Any) -> None:
        if self.closed:
            self._warn_once("what is logged in or after on_run_end is dropped")
            return
        self.outbox.append((hook, arguments, get_ident()))
        if self.idle:
            self.flush()

    def _drain(self) -> None:
        run, outbox = self.run, self.outbox
        for path in [path for path in self.unwritten if "://" in path or os.path.exists(path)]:
            self.unwritten.remove(path)
            outbox.append(("on_checkpoint", (redact(path) if "://" in path else path,), self._thread))
        self.busy = True
        try:
            for _round in range(MAX_ECHO_ROUNDS):
                for _note in range(len(outbox)):
                    hook, arguments, _ = outbox.popleft()
                    counters = () if hook == "on_params" else (run.iteration, run.epoch)
                    self.dispatcher.channels[hook].send(run, *arguments, *counters)
                if not outbox:
                    return
                if len(outbox) > MAX_ECHOES:
                    break
        finally:
            self.busy = False
        # What other threads have sent meanwhile is no echo, and waits for the next event.
        waiting = [outbox.popleft() for _ in range(len(outbox))]
        kept = [note for note in waiting if note[2] != self._thread]
        outbox.extendleft(reversed(kept))
        if len(kept) < len(waiting):
            self._warn_once("plugins keep answering what plugins emit; the echo was cut off")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)
