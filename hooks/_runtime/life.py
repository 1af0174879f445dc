"""A run's start and its end, and what one run leaves for the next."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from .._values.errors import suggest
from .._values.logging import get_logger
from .._values.metrics import ReadOnly
from .._values.params import flatten_params
from ..specs import Status
from .agreement import Agreement
from .counters import Counters, Progress
from .dispatch import PluginStats
from .queue import EventQueue, State
from .run import Run
from .state import Lineage

log = get_logger("trainhooks")


class Duties(NamedTuple):
    """What a loop must do at the turns of its run's life."""

    before_save: Callable[[], None]  # deliver what a checkpoint must include
    wind_down: Callable[[], None]  # deliver what is left at a clean end
    let_go: Callable[[], None]  # at any end, before `on_run_end`


class Counts(NamedTuple):
    """A framework's own counts of what is done."""

    iteration: int | None = None
    epoch: int = 0
    step: int | None = None
    counts_steps: bool = False


@dataclasses.dataclass
class Memory:
    """What a `Hooks` keeps from one run to the next."""

    params: Mapping[str, Any]
    name: str | None
    stateful_plugins: list[str]
    progress: Progress = dataclasses.field(default_factory=Progress)
    lineage: Lineage | None = None
    restored: bool = False  # these two come from a checkpoint, and no training has gone on from it
    stats: dict[str, PluginStats] = dataclasses.field(default_factory=dict)
    running: tuple[Run, Duties] | None = None


@dataclasses.dataclass(eq=False)
class Life:
    """Starts one run and ends it, exactly once."""

    run: Run
    memory: Memory
    counters: Counters
    queue: EventQueue
    agreement: Agreement

    def start(self, counts: Counts, params: object, duties: Duties) -> None:
        memory, run = self.memory, self.run
        if self.queue.state is not State.NEW:
            raise RuntimeError("a loop serves one run: make a new one with hooks.loop()")
        if memory.running:
            raise RuntimeError("these hooks are already in a run: end it first, or use a second Hooks")
        self._take_up_progress(counts)
        self._join_job()
        memory.running = run, duties
        try:
            self.queue.start_plugins(run)
            self.agreement.reach()
            self.queue.open(ReadOnly({**_framework_params(params), **memory.params}))
            self.agreement.reach()
        except BaseException as error:
            self._finish(None, error, duties)
            raise

    def end(self, status: Status | None, error: BaseException | None, duties: Duties) -> None:
        if status is not None and status not in get_args(Status):
            raise ValueError(f"there is no status {status!r}. {suggest(str(status), get_args(Status))}")
        failures = self.queue.failures
        if error is not None and self.queue.state is State.NEW:
            self.agreement.withdraw()
            with contextlib.suppress(Exception):
                self.start(Counts(), None, duties)
        # A forked child that exits unwinds its parent's `with` statement too.
        if self.queue.state in (State.NEW, State.CLOSED) or os.getpid() != self.queue.process:
            return
        if error is None and failures.raised is not None:  # the user's handler swallowed it
            status, error = None, failures.raised
        if error is not None or status in ("failed", "interrupted"):
            self._finish(status, error, duties)
            return
        try:
            duties.wind_down()
            self.agreement.reach()
        except BaseException as late:
            self._finish(None, late, duties)
            raise
        self._finish("stopped" if self.agreement.stop_asked else status or "completed", None, duties)
        failures.raise_fatal()

    def _take_up_progress(self, counts: Counts) -> None:
        memory, run, earlier = self.memory, self.run, self.memory.progress
        if run.kind == "fit" and not memory.restored:
            memory.progress = Progress()
        if counts.iteration is not None and counts.iteration != memory.progress.iteration:
            step = earlier.step if counts.iteration == earlier.iteration else None
            memory.progress = Progress(counts.iteration, counts.epoch, counts.iteration, step=step)
            memory.restored = False
        progress = memory.progress
        if run.kind == "fit" and not counts.counts_steps:
            progress.step = None
        elif run.kind == "fit" and progress.step is None:
            progress.step = progress.iteration if counts.step is None else counts.step
        self.counters.begin(progress)
        run.resumed = memory.restored or (run.kind == "fit" and progress.iteration > 0)
        if run.resumed and not (memory.restored or memory.stats or run.rank) and memory.stateful_plugins:
            names = ",".join(memory.stateful_plugins)
            log.warning("training resumes, but the state of the hooks was not loaded", starting_afresh=names)
        memory.restored &= run.kind != "fit"  # a validation may come between the load and the training

    def _join_job(self) -> None:
        memory, run = self.memory, self.run
        parent, run.name = memory.lineage, memory.name
        if parent and (run.resumed or run.kind != "fit"):
            run.parent_id = parent.run_id
            if run.name in (None, parent.name) or run.kind != "fit":
                run.job_id, run.name = parent.job_id, parent.name
        self.agreement.share_ids()
        if run.kind == "fit":
            memory.lineage = Lineage(run.job_id, run.id, run.name)

    def _finish(self, status: Status | None, error: BaseException | None, duties: Duties) -> None:
        dispatcher = self.queue.dispatcher
        self.counters.leave_epoch(finished=False)
        self.counters.settle_steps()
        try:
            try:
                duties.let_go()
            finally:
                self.queue.close(
                    status or ("failed" if isinstance(error, Exception) else "interrupted"), error
                )
        finally:
            self.memory.running, self.memory.stats = None, dispatcher.stats()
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
