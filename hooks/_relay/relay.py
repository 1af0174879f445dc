"""`Relay`: runs an observing plugin in a helper process that follows a journal."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from .._journal.delivery import CHART_OPTIONS, Delivery
from .._journal.file import lost_at_the_end
from .._journal.writer import JournalWriter
from .._loading.discovery import Installed
from .._loading.references import find_factory, reference_to
from .._runtime.run import Run
from .._values.errors import ConfigError, JournalError, StateError
from .._values.logging import get_logger
from ..specs import Status, hookimpl
from ..support import Rule, check_options, checked, version_of
from .command import resume_command, secret_options
from .supervisor import Supervisor

STATE_VERSION = 2
_JOB = Rule(re.compile(r"\w[\w.-]{0,99}").fullmatch, "up to 100 letters, digits, '_', '.' and '-'")
Seconds = Annotated[float, Rule(lambda seconds: 0 <= seconds < 1e6, "from 0 to 999,999 seconds")]

log = get_logger("trainhooks")
# For each run: the name and the job of each relay that has joined it.
_relays_of: weakref.WeakKeyDictionary[Run, list[tuple[str, str]]] = weakref.WeakKeyDictionary()


class Undelivered(RuntimeError):
    """A replay ended with events that its relay could not deliver."""


class Relay(JournalWriter):
    """Runs a plugin in a helper process, so that training pays only for writing a journal.

    The helper builds the plugin from `options`, and repeats a call that raises until it returns. A
    `ConfigError` makes it give up. If the plugin has a `flush()` method, events count as delivered
    only once that has returned, with anything but `False`.

    Args:
        plugin: A class that another process can import, or an entry-point name.
        options: Its keyword arguments, as JSON data.
        directory: Where the journals go.
        deadline: How many seconds the end of a run waits for the helper.
        start_timeout: How many seconds the start waits for the plugin's `on_run_start`, so that a
            `ConfigError` there fails the run.
        job: A fixed value for the `job` property.
    """

    @checked
    def __init__(
        self,
        plugin: Any,
        options: Mapping[str, Any] | None = None,
        *,
        directory: str | os.PathLike[str] = ".trainhooks",
        deadline: Seconds = 30.0,
        start_timeout: Seconds = 0.0,
        job: Annotated[str, _JOB] | None = None,
    ) -> None:
        super().__init__(directory)
        self._reference = reference_to(plugin)
        factory = find_factory(self._reference)
        self._options = _as_json(options or {})
        if options is not None or type(self).options_for_helper is Relay.options_for_helper:
            check_options(f"plugin {self._reference!r}", factory, self._options)
        self.all_ranks = bool(getattr(factory, "all_ranks", False))
        self.job_is_given = job is not None  # then `rewind="auto"` never leaves the tracker's run
        self._on_all_ranks = self.all_ranks
        self._deadline = deadline
        self._start_timeout = start_timeout
        self._given_job = job
        self._job: str | None = None
        self._job_has_trained = False
        self._keeps_old_names = False
        self._supervisor: Supervisor | None = None
        self._on_progress: Callable[[int, int], None] | None = None

    @property
    def job(self) -> str:
        """The id of a fit with its tests and its resumes: `run.job_id`, unless one is given or stored.

        Read before the job's first run, it is settled at random.
        """
        self._job = self._job or os.urandom(16).hex()
        return self._given_job or self._job

    def options_for_helper(self) -> dict[str, Any]:
        """The plugin's options, asked for at each start. Override it to pass on `job`.

        A subclass with an entry point must accept the same options, since the resume command gives it them.
        """
        return dict(self._options)

    def state_dict(self) -> dict[str, Any]:
        job = self._given_job or self._job
        return {"version": STATE_VERSION, "job": job, "old_names": self._keeps_old_names}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = _upgrade(state, type(self).__name__)
        self._job = state["job"]
        self._keeps_old_names = state["old_names"] and self._given_job in (None, self._job)
        self._job_has_trained = False

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        name = self._command_name()
        instance = self._join_job(run, name)
        if run.rank and run.live and not self._on_all_ranks:
            return
        options = _as_json(self.options_for_helper())
        super().on_run_start(run)
        self._audience = name
        journal = str(self.path)
        delivery = Delivery(
            name,
            resume_command(journal, name, options),
            self.job,
            self.job_is_given,
            instance,
            {option: options[option] for option in CHART_OPTIONS if option in options},
            self._keeps_old_names,
        )
        try:
            delivery.save(journal)
            self._supervisor = Supervisor(journal, delivery, self._reference, options, self._deadline)
            self._supervisor.await_start(self._start_timeout)
        except BaseException:
            if self._supervisor:
                self._supervisor.kill()
            self._supervisor = None
            self._close()
            raise

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        supervisor, file = self._supervisor, self._journal
        self._supervisor = None
        if supervisor and file:
            try:
                super().on_run_end(run, status, error)
            finally:
                self._finish(supervisor, file.lines, live=run.live)

    def _resume(self, journal: str) -> None:
        """Deliver what an earlier helper left."""
        delivery = Delivery.load(journal)
        name = self._command_name()
        if delivery.plugin != name:
            raise JournalError(f"{journal} was relayed to {delivery.plugin!r}, not {name!r}: name that one")
        if not delivery.done:
            with open(journal, "rb") as file:
                lines = sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))
            options = _as_json(self.options_for_helper())
            supervisor = Supervisor(
                os.path.abspath(journal), delivery, self._reference, options, self._deadline
            )
            self._finish(supervisor, lines, live=False)

    def _finish(self, supervisor: Supervisor, lines: int, *, live: bool) -> None:
        progress = self._on_progress or (lambda done, total: None)
        try:
            # Nobody waits to train on in a replay, so there the deadline counts only while calls fail.
            supervisor.finish(self._deadline if live else math.inf, lambda done: progress(done, lines))
        finally:
            if not supervisor.delivery.done:
                log.warning(_undelivered(supervisor, lines))
        if not live and not supervisor.delivery.done:
            raise Undelivered("not every event was delivered")

    def _join_job(self, run: Run, name: str) -> str:
        """Settle `job`. Returns what tells this relay's journals from those of its like with the same job."""
        if run.kind == "fit":
            is_renamed = run.parent_id is not None and run.job_id == run.id
            if is_renamed or (self._job_has_trained and not run.resumed):
                self._job = None
                self._keeps_old_names = False
            self._job_has_trained = True
        # The ranks share the job's id, and built their plugins in the same order.
        joined = _relays_of.setdefault(run, [])
        if self._job is None and run.live:
            twins = sum(other == name for other, _ in joined)
            self._job = (
                hashlib.sha256(f"{run.job_id} {twins}".encode()).hexdigest()[:32] if twins else run.job_id
            )
        joined.append((name, self.job))
        return f"{run.rank}.{joined.count(joined[-1]) - 1}"

    def _command_name(self) -> str:
        installed = Installed()
        name = installed.name_of(self)
        return name if name in installed.claims else self._reference

    def __getstate__(self) -> dict[str, Any]:
        # A copy that trains in a spawned process belongs to this job, so settle on it now.
        return {**super().__getstate__(), "_job": self.job, "_supervisor": None, "_on_progress": None}


def _upgrade(state: Mapping[str, Any], owner: str) -> Mapping[str, Any]:
    """A job with a state of version 1 began under the older rules for the names of charts."""
    if version_of(state, STATE_VERSION, owner) == 1:
        state = {**state, "old_names": True}
    job = state.get("job", "")
    if not isinstance(state.get("old_names"), bool) or not (job is None or _JOB.test(str(job))):
        raise StateError(f"the saved state of {owner} is damaged: resume from another checkpoint")
    return state


def _undelivered(supervisor: Supervisor, lines: int) -> str:
    secrets = ", ".join(secret_options(supervisor.options))
    caveat = f" (it leaves out the secret {secrets}: set that in the environment)" if secrets else ""
    delivery = supervisor.delivery
    left = max(lines - delivery.lines, 1)
    if lost := lost_at_the_end(supervisor.journal):
        return (
            f"{delivery.plugin}: {lost:,} events are not delivered, and not in the journal: its disk was "
            f"full when the run ended. This command delivers all that the journal holds{caveat}:\n"
            f"{delivery.command}"
        )
    return (
        f"{delivery.plugin}: {left:,} of {lines:,} events are not delivered "
        f"({supervisor.failure or 'the deadline passed'}). They are on disk, and this command finishes the "
        f"job{caveat}:\n{delivery.command}"
    )


def _as_json(options: Mapping[str, Any]) -> dict[str, Any]:
    copy = {}
    for name, value in options.items():
        try:
            copy[name] = json.loads(json.dumps(value, default=os.fspath))
        except (TypeError, ValueError, RecursionError):
            raise ConfigError(
                f"option {name!r} cannot be sent to a helper process: "
                f"use text, paths, numbers, booleans, lists and dicts"
            ) from None
    return copy
