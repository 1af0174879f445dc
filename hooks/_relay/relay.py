"""`Relay`: runs an observing plugin in a helper process that follows a journal."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from .._journal.file import lost_at_the_end
from .._journal.writer import JournalWriter
from .._loading.discovery import Installed
from .._loading.references import find_factory, reference_to
from .._runtime.run import Run
from .._values.errors import ConfigError, JournalError, StateError
from .._values.logging import get_logger
from .._values.options import check_options
from ..specs import Status, hookimpl
from .delivery import Delivery, resume_command, secret_options
from .supervisor import Supervisor

STATE_VERSION = 1
_JOB = r"\w[\w.-]{0,99}"

log = get_logger("trainhooks")
_serials = itertools.count()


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

    def __init__(
        self,
        plugin: type | str,
        options: Mapping[str, Any] | None = None,
        *,
        directory: str | os.PathLike[str] = ".trainhooks",
        deadline: float = 30.0,
        start_timeout: float = 0.0,
        job: str | None = None,
    ) -> None:
        super().__init__(directory)
        for name, seconds in (("deadline", deadline), ("start_timeout", start_timeout)):
            if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < 1e6:
                raise ConfigError(f"{name!r} must be from 0 to 999,999 seconds, not {seconds!r}")
        if job is not None and not (isinstance(job, str) and re.fullmatch(_JOB, job)):
            raise ConfigError(f"'job' must be up to 100 letters, digits, '_', '.' and '-', not {job!r}")
        self._reference = reference_to(plugin)
        factory = find_factory(self._reference)
        self._options = _as_json(options or {})
        if options is not None or type(self).options_for_helper is Relay.options_for_helper:
            check_options(f"plugin {self._reference!r}", factory, self._options)
        self.all_ranks = self._on_all_ranks = bool(getattr(factory, "all_ranks", False))
        self._deadline, self._start_timeout = deadline, start_timeout
        self._job, self._job_is_fixed, self._job_has_trained = job, job is not None, False
        self._serial = next(_serials)
        self._supervisor: Supervisor | None = None
        self._on_progress: Callable[[int, int], None] | None = None

    @property
    def job(self) -> str:
        """A name that stays the same from a fit to its tests and its resumes. A fresh fit gets a new one."""
        if self._job is None:
            self._job = os.urandom(16).hex()
        return self._job

    def options_for_helper(self) -> dict[str, Any]:
        """The plugin's options, asked for at each start. Override it to pass on `job`.

        A subclass with an entry point must accept the same options, since the resume command gives it them.
        """
        return dict(self._options)

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "job": self.job}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION or not re.fullmatch(_JOB, str(state.get("job", ""))):
            raise StateError(
                f"the saved state of {type(self).__name__} is damaged, or newer than version "
                f"{STATE_VERSION}: upgrade trainhooks, or resume from another checkpoint"
            )
        if not self._job_is_fixed:
            self._job, self._job_has_trained = str(state["job"]), False

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._choose_job(run)
        if run.rank and run.live and not self._on_all_ranks:
            return
        options = _as_json(self.options_for_helper())
        super().on_run_start(run)
        try:
            journal, name = str(self.path), self._command_name()
            self._audience = name
            delivery = Delivery(name, resume_command(journal, name, options))
            delivery.save(journal)
            self._supervisor = Supervisor(journal, delivery, self._reference, options, self._deadline)
            self._supervisor.await_start(self._start_timeout)
        except BaseException:
            supervisor, self._supervisor = self._supervisor, None
            if supervisor:
                supervisor.kill()
            self._close()
            raise

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        supervisor, self._supervisor, file = self._supervisor, None, self._journal
        if supervisor is None or file is None:
            return
        try:
            super().on_run_end(run, status, error)
        finally:
            self._finish(supervisor, file.lines, live=run.live)

    def _resume(self, journal: str) -> None:
        """Deliver what an earlier helper left."""
        delivery, name = Delivery.load(journal), self._command_name()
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
            if not supervisor.done:
                log.warning(_undelivered(supervisor, lines))
        if not live and not supervisor.done:
            raise Undelivered("not every event was delivered")

    def _choose_job(self, run: Run) -> None:
        if run.kind == "fit" and not self._job_is_fixed:
            is_renamed = run.parent_id is not None and run.job_id == run.id
            if is_renamed or (self._job_has_trained and not run.resumed):
                self._job = None
            self._job_has_trained = True
            if self._job is None and run.world_size > 1 and run.live:
                # The ranks share the run's id, and built their plugins in the same order.
                self._job = hashlib.sha256(f"{run.id} {self._serial}".encode()).hexdigest()[:32]

    def _command_name(self) -> str:
        installed = Installed()
        name = installed.name_of(self)
        return name if name in installed.claims else self._reference

    def __getstate__(self) -> dict[str, Any]:
        # A copy that trains in a spawned process belongs to this job, so settle on it now.
        return {**super().__getstate__(), "_job": self.job, "_supervisor": None, "_on_progress": None}


def _undelivered(supervisor: Supervisor, lines: int) -> str:
    secrets = ", ".join(secret_options(supervisor.options))
    caveat = f" (it leaves out the secret {secrets}: set that in the environment)" if secrets else ""
    delivery, left = supervisor.delivery, max(lines - supervisor.lines, 1)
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
    if not isinstance(options, Mapping):
        raise ConfigError(f"a relay's options must be a mapping, not {type(options).__name__}")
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
