"""A relay's side in the helper process: follows a journal, feeds one plugin, and records its progress."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic, sleep
from typing import Any

from .._journal.artifacts import PARTIAL
from .._journal.file import lost_at_the_end
from .._journal.format import Record
from .._journal.reader import JournalReader
from .._journal.replay import Playback
from .._loading.references import find_factory
from .._loading.registry import register
from .._runtime.dispatch import Dispatcher
from .._runtime.run import Run
from .._values.errors import ConfigError, JournalError, describe
from .._values.secrets import MASK, is_secret_name, redact
from .charts import Charts
from .delivery import Delivery

# A flush comes after this many values or seconds. That bounds what is sent twice after a crash.
FLUSH_VALUES = 1_000
FLUSH_SECONDS = 1.0
_POLL_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 5.0


class SupervisorLine(logging.Handler):
    """The line to the training process, which also carries the plugin's log lines."""

    def __init__(self) -> None:
        super().__init__()
        self._reports = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)  # what the plugin prints must not pass for a report
        # On Windows, loading a library can hang for as long as a thread waits on the standard input.
        self._commands = os.fdopen(os.dup(0), "rb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self.orders: dict[str, Any] = json.loads(self._commands.readline())
        self._secrets = list(_secrets_in(self.orders["options"]))
        self.writing_is_over = threading.Event()
        self._gone = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._outlive_briefly, daemon=True).start()

    def tell(self, kind: str, detail: object = None) -> None:
        if isinstance(detail, str):
            for secret in self._secrets:
                detail = detail.replace(secret, MASK)
            detail = redact(detail)[:2_000]
        with contextlib.suppress(OSError):
            self._reports.write(json.dumps([kind, detail]).encode() + b"\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.tell("warning" if record.levelno >= logging.WARNING else "info", record.getMessage())

    def _listen(self) -> None:
        for _ in self._commands:
            self.writing_is_over.set()
        self._gone.set()

    def _outlive_briefly(self) -> None:
        # Forked data workers keep the pipe open after the parent's death, so watch its id as well.
        while not self._gone.wait(_POLL_SECONDS):
            if os.name == "posix" and os.getppid() != self.orders["parent"]:
                break
        self.writing_is_over.set()
        sleep(self.orders["deadline"])
        os._exit(1)


class Worker:
    def __init__(self, supervisor: SupervisorLine, reader: JournalReader) -> None:
        self._supervisor, self._reader = supervisor, reader
        self._delivery = Delivery(**supervisor.orders["delivery"])
        self._plugin = find_factory(supervisor.orders["plugin"])(**supervisor.orders["options"])
        self._dispatcher = Dispatcher(register({self._delivery.plugin: self._plugin}), strict=True)
        self._open_epoch = self._delivery.open_epoch
        self._line = self._delivery.lines
        self._unflushed, self._flushed_at = 0, monotonic()
        self._can_save = self._is_first_failure = True

    def deliver(self) -> None:
        start = self._reader.read()
        if start is None:
            raise JournalError(f"{self._reader.path} is empty")
        playback = Playback(start)
        self._start(playback.run)
        for skipped in self._reader.skip_to(self._delivery.lines):
            playback.run.total_iterations = skipped["total_iterations"] or playback.run.total_iterations
        if self._open_epoch:
            self._send("on_epoch_start", playback.run, self._open_epoch)
        end = None
        for record in self._follow():
            if record["event"] == "artifact":
                self._await_copy(record["path"])
            hook, arguments = playback.enter(record)
            if hook == "on_run_end":
                end = arguments
                break
            if hook and record["for"] in (None, self._delivery.plugin):
                self._send(hook, *arguments)
            self._line = self._reader.line
            if hook in ("on_epoch_start", "on_epoch_end"):
                self._open_epoch = record["epoch"] if hook == "on_epoch_start" else 0
            self._unflushed += len(record.get("metrics") or record.get("params") or ())
            self._flush_if_due()
        self._flush()
        self._send("on_run_end", *(end or playback.missing_end()))
        if end is None and (lost := lost_at_the_end(self._reader.path)):
            self._record(done=False)
            raise JournalError(f"the journal lacks {lost:,} events")
        self._line = self._reader.line
        self._record(done=True)

    def _start(self, run: Run) -> None:
        charts = self._plugin if isinstance(self._plugin, Charts) else None
        if charts:
            charts.follow(self._reader.path, is_new=not self._delivery.lines)
        self._send("on_run_start", run)
        self._supervisor.tell("working")
        for hook, arguments in charts._earlier_events() if charts else ():
            self._send(hook, *arguments)
            self._unflushed += len(arguments[1]) if hook in ("on_metrics", "on_params") else 0
            self._flush_if_due()

    def _follow(self) -> Iterator[Record]:
        while True:
            growing = not self._supervisor.writing_is_over.is_set()
            self._reader.reopen_if_replaced()
            while record := self._reader.read(growing=growing):
                yield record
            if not growing:
                return
            self._flush_if_due()
            self._supervisor.writing_is_over.wait(_POLL_SECONDS)

    def _await_copy(self, path: str) -> None:
        while os.path.exists(path + PARTIAL) and not self._supervisor.writing_is_over.wait(_POLL_SECONDS):
            self._flush_if_due()

    def _send(self, hook: str, *arguments: Any) -> None:
        self._persist(self._send_once, hook, arguments)

    def _send_once(self, hook: str, arguments: tuple[Any, ...]) -> None:
        self._dispatcher.channels[hook].send(*arguments)
        self._dispatcher.failures.raise_fatal()

    def _flush_if_due(self) -> None:
        if self._unflushed >= FLUSH_VALUES or monotonic() - self._flushed_at >= FLUSH_SECONDS:
            self._flush()

    def _flush(self) -> None:
        flush = getattr(self._plugin, "flush", lambda: None)
        if self._persist(flush) is not False and self._line > self._delivery.lines:
            self._record(done=False)
        self._unflushed, self._flushed_at = 0, monotonic()

    def _persist(self, call: Callable[..., object], *arguments: Any) -> object:
        """Repeat a call until it returns. At the deadline, this process is ended."""
        pause = 0.0
        while True:
            try:
                result = call(*arguments)
            except ConfigError:
                raise
            except Exception as error:
                if self._is_first_failure:
                    self._is_first_failure = False
                    self._supervisor.tell(
                        "warning", f"events wait on disk while delivery fails: {describe(error)}"
                    )
                self._supervisor.tell("failing", describe(error))
                pause = min(2 * pause or 0.25, _LONGEST_PAUSE_SECONDS)
                if self._supervisor.writing_is_over.is_set():
                    sleep(min(pause, 1.0))
                else:
                    self._supervisor.writing_is_over.wait(pause)
            else:
                if pause:
                    self._supervisor.tell("working")
                return result

    def _record(self, *, done: bool) -> None:
        delivery = self._delivery
        delivery.lines, delivery.open_epoch, delivery.done = self._line, self._open_epoch, done
        try:
            delivery.save(self._reader.path)
        except OSError as error:
            if self._can_save:
                self._supervisor.tell(
                    "warning", f"progress cannot be saved, so a resume will repeat: {error}"
                )
            self._can_save = False
        self._supervisor.tell("delivered", vars(delivery))


def _secrets_in(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _secrets_in(value)
        elif is_secret_name(name):
            items = value if isinstance(value, list) else [value]
            yield from (item for item in items if isinstance(item, str) and len(item) > 3)


@contextlib.contextmanager
def _claim(journal: str) -> Iterator[None]:
    """Two helpers on one journal would deliver everything twice. The journal's own file is shared."""
    lock = f"{journal}.lock"
    if sys.platform != "win32":
        import fcntl

        try:
            # Held until this process ends.
            fcntl.flock(os.open(lock, os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError("another helper is still delivering this journal: try again later") from None
        except OSError:  # a file system without locks
            pass
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.remove(lock)


def main() -> None:
    # A scheduler sends this to every process of a job. This one has the end to deliver, within its deadline.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    supervisor = SupervisorLine()
    logger = logging.getLogger("trainhooks")
    logger.addHandler(supervisor)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        with JournalReader(supervisor.orders["journal"]) as reader, _claim(reader.path):
            Worker(supervisor, reader).deliver()
    except Exception as error:
        supervisor.tell(
            "refused", str(error) if isinstance(error, ConfigError | JournalError) else describe(error)
        )
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(0)  # a tracker's threads and exit handlers could wait for minutes


if __name__ == "__main__":
    main()
