"""A run's start and its end, and what one run leaves for the next."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, get_args

from .._values.errors import suggest
from .._values.logging import get_logger
from .._values.metrics import ReadOnly
from .._values.params import flatten_params
from ..specs import Status
from .agreement import Agreement
from .counters import Counters, Progress
from .dispatch import PluginStats
from .queue import EventQueue, State
from .reading import Reading
from .run import Run

log = get_logger("trainhooks")


@dataclasses.dataclass
class Memory:
    """What a `Hooks` keeps from one run to the next."""

    params: Mapping[str, Any]
    stateful_plugins: list[str]
    progress: Progress = dataclasses.field(default_factory=Progress)
    restored: bool = False  # `progress` comes from a checkpoint, and no training has gone on from it
    stats: dict[str, PluginStats] = dataclasses.field(default_factory=dict)
    running: Life | None = None


@dataclasses.dataclass(eq=False)
class Life:
    """Starts one run and ends it, exactly once.

    `before_save` delivers what a checkpoint must include. `wind_down` does the same for a clean end.
    """

    run: Run
    memory: Memory
    counters: Counters
    queue: EventQueue
    agreement: Agreement
    reading: Reading | None  # `run` holds it weakly
    before_save: Callable[[], None] | None = None

    def start(
        self, iteration: int | None, epoch: int, params: object, before_save: Callable[[], None]
    ) -> None:
        memory, run = self.memory, self.run
        if self.queue.state is not State.NEW:
            raise RuntimeError("a loop serves one run: make a new one with hooks.loop()")
        if memory.running:
            raise RuntimeError("these hooks are already in a run: end it first, or use a second Hooks")
        self._take_up_progress(iteration, epoch)
        self.agreement.share_id()
        memory.running, self.before_save = self, before_save
        try:
            self.queue.start_plugins(run)
            self.agreement.reach()
            self.queue.open(ReadOnly({**_framework_params(params), **memory.params}))
            self.agreement.reach()
        except BaseException as error:
            self._abort(None, error)
            raise

    def end(self, status: Status | None, error: BaseException | None, wind_down: Callable[[], None]) -> None:
        if status is not None and status not in get_args(Status):
            raise ValueError(f"there is no status {status!r}. {suggest(str(status), get_args(Status))}")
        failures = self.queue.failures
        if error is not None and self.queue.state is State.NEW:
            self.agreement.withdraw()
            with contextlib.suppress(Exception):
                self.start(None, 0, None, lambda: None)
        if self.memory.running is not self:
            return
        if error is None and failures.raised is not None:  # the user's handler swallowed it
            status, error = None, failures.raised
        if error is not None or status in ("failed", "interrupted"):
            self._abort(status, error)
            return
        try:
            wind_down()
            self.agreement.reach()
        except BaseException as late:
            self._abort(None, late)
            raise
        self._finish("stopped" if self.agreement.stopping else status or "completed", None)
        failures.raise_fatal()

    def _abort(self, status: Status | None, error: BaseException | None) -> None:
        self._finish(status or ("failed" if isinstance(error, Exception) else "interrupted"), error)

    def _take_up_progress(self, iteration: int | None, epoch: int) -> None:
        memory, run = self.memory, self.run
        if run.kind == "fit" and not memory.restored:
            memory.progress = Progress()
        if iteration is not None and iteration != memory.progress.iteration:
            memory.progress, memory.restored = Progress(iteration, epoch, iteration), False
        self.counters.begin(memory.progress)
        run.resumed = memory.restored or (run.kind == "fit" and memory.progress.iteration > 0)
        if run.resumed and not (memory.restored or memory.stats or run.rank) and memory.stateful_plugins:
            names = ",".join(memory.stateful_plugins)
            log.warning("training resumes, but the state of the hooks was not loaded", starting_afresh=names)
        memory.restored &= run.kind != "fit"  # a validation may come between the load and the training

    def _finish(self, status: Status, error: BaseException | None) -> None:
        dispatcher = self.queue.dispatcher
        self.counters.leave_epoch(finished=False)
        try:
            self.queue.close(status, error)
        finally:
            self.memory.running, self.memory.stats, self.before_save = None, dispatcher.stats(), None
            self.reading = None
            dispatcher.failures.raised = None
            if error is not None:
                dispatcher.failures.fatal = None  # its traceback would keep the trainer alive
        dispatcher.log_summary(costs=self.run.rank == 0)


def _framework_params(params: object) -> Mapping[str, Any]:
    try:
        return flatten_params({} if params is None else params)
    except Exception as error:  # the user did not ask for these, so they must not end the run
        log.warning("the framework's hyperparameters are left out", reason=str(error))
        return {}
