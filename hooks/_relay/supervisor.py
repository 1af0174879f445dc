"""A relay's side in the training process: starts the worker, hears its reports, and makes sure it ends."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from .._journal.delivery import Delivery
from .._loading.discovery import PYTHON
from .._runtime.signals import heard_signals
from .._values.errors import ConfigError
from .._values.logging import get_logger

MAX_RESTARTS = 2
REPLACE_ME = 75  # the exit code of a helper that asks for another, which is no fault

log = get_logger("trainhooks")


class Supervisor:
    """Runs one journal's worker in a helper process. A thread hears it, and replaces it if it dies."""

    def __init__(
        self, journal: str, delivery: Delivery, plugin: str, options: dict[str, Any], deadline: float
    ) -> None:
        self.journal = journal
        self.delivery = delivery
        self.options = options
        self.failure: str | None = None
        self._plugin = plugin
        self._deadline = deadline
        self._has_failed = False
        self._refused = False
        self._writing_is_over = False
        self._killed = False
        self._awaited = False
        self._answered = threading.Event()
        self._lock = threading.Lock()
        # The first log line imports structlog, which must not happen on the listener in mid-training.
        log.debug("starting a helper process", plugin=delivery.plugin, journal=journal)
        self._spawn()
        self._listener = threading.Thread(target=self._listen, name="trainhooks-relay", daemon=True)
        self._listener.start()

    def await_start(self, seconds: float) -> None:
        """Wait for the outcome of the plugin's first `on_run_start`, and raise its `ConfigError`."""
        if not seconds:
            return
        self._awaited = True
        answered = self._answered.wait(seconds)
        self._awaited = False
        if self._refused:
            raise ConfigError(f"{self.delivery.plugin}: {self.failure}")
        if not answered:
            self._warn(f"no answer within {seconds:g} seconds; training goes on, and events wait on disk")

    def finish(self, seconds: float, progress: Callable[[int], None]) -> None:
        """Let the helper deliver the rest, for at most `seconds`."""
        limit = monotonic() + seconds
        try:
            with self._lock:
                self._writing_is_over = True
                self._tell(b"end\n")
            while self._listener.is_alive() and monotonic() < limit:
                self._listener.join(0.1)
                progress(self.delivery.lines)
        finally:
            self.kill()
            if not self.delivery.done and not Delivery.find(self.journal):
                with contextlib.suppress(OSError):  # its folder was deleted, and the resume command needs it
                    self.delivery.save(self.journal)

    def kill(self) -> None:
        with self._lock:
            self._killed = True
            if self._process.poll() is None:
                # macOS answers with PermissionError for a group whose processes have all ended.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    if sys.platform == "win32":
                        self._process.kill()
                    else:
                        os.killpg(self._process.pid, signal.SIGKILL)
        self._listener.join(5)

    def _spawn(self) -> None:
        import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        with _blocking_signals() as signals:
            self._process = subprocess.Popen(
                [PYTHON, "-P", "-m", "trainhooks._relay.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": import_path},
                # Ctrl-C is for the training process, which then waits for this one.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        # Sent through a pipe: a command line is public, and options may be secret.
        orders = {
            "journal": self.journal,
            "delivery": vars(self.delivery),
            "plugin": self._plugin,
            "options": self.options,
            "deadline": self._deadline,
            "parent": os.getpid(),
            "signals": signals,
        }
        self._tell(json.dumps(orders).encode() + (b"\nend\n" if self._writing_is_over else b"\n"))

    def _tell(self, words: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # it has ended, as the listener finds out
            self._process.stdin.write(words)
            self._process.stdin.flush()

    def _listen(self) -> None:
        deaths = 0
        while True:
            code = self._follow(self._process)
            with self._lock:
                if self.delivery.done or self._refused or self._killed:
                    break
                if code != REPLACE_ME:
                    deaths += 1
                    self.failure = f"its helper process died with exit code {code}"
                    if deaths > MAX_RESTARTS:
                        self._warn(f"{self.failure}; training goes on, and events wait on disk")
                        break
                    self._warn(f"{self.failure}; another takes over")
                try:
                    self._spawn()
                except OSError as error:
                    self._warn(f"no helper process can be started ({error}); events wait on disk")
                    break
        self._answered.set()

    def _follow(self, process: subprocess.Popen[bytes]) -> int:
        assert process.stdout and process.stdin
        with process.stdout:
            for line in process.stdout:
                # Start-up code, such as a sitecustomize, may print before the helper takes over its stdout.
                with contextlib.suppress(ValueError, TypeError):
                    self._hear(*json.loads(line))
        code = process.wait()
        with self._lock, contextlib.suppress(OSError):
            process.stdin.close()
        return code

    def _hear(self, kind: str, detail: Any) -> None:
        if kind == "delivered":
            vars(self.delivery).update(detail)
        elif kind == "warning":
            self._warn(detail)
        elif kind == "info":
            log.info(f"{self.delivery.plugin}: {detail}")
        elif kind == "working":
            self.failure = None
        elif kind == "failing":
            self.failure = detail
            if not self._has_failed:
                self._warn(f"events wait on disk while delivery fails: {detail}")
            self._has_failed = True
        elif kind == "refused":
            self.failure = detail
            self._refused = True
            if not self._awaited and not self._writing_is_over:
                self._warn(f"delivery has stopped ({detail}); training goes on, and events wait on disk")
        if kind in ("working", "failing", "refused"):
            self._answered.set()

    def _warn(self, message: str) -> None:
        log.warning(f"{self.delivery.plugin}: {message}")


@contextlib.contextmanager
def _blocking_signals() -> Iterator[list[int]]:
    """A scheduler signals every process of a job. A child inherits the block, until it has its handlers."""
    if sys.platform == "win32":
        yield []
        return
    numbers = [int(number) for number in (*heard_signals(), signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield numbers
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
