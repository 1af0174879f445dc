"""The helper's link to the training process: its orders, its reports, and how long it outlives it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import threading
from collections.abc import Iterator
from time import monotonic, sleep
from typing import Any

from .._values.secrets import MASK, is_secret_name, redact
from .claims import Claims

POLL_SECONDS = 0.2


class Link(logging.Handler):
    """It also carries the plugin's log lines."""

    def __init__(self) -> None:
        super().__init__()
        self._reports = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # what the plugin prints must not pass for a report
        # On Windows, loading a library can hang for as long as a thread waits on the standard input.
        self._commands = os.fdopen(os.dup(0), "rb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self.orders: dict[str, Any] = json.loads(self._commands.readline())
        self.claims = Claims()
        self.writing_is_over = threading.Event()
        self._secrets = list(_secrets_in(self.orders["options"]))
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
            self._reports.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.tell("warning" if record.levelno >= logging.WARNING else "info", record.getMessage())

    def _listen(self) -> None:
        for _ in self._commands:
            self.writing_is_over.set()
        self._gone.set()

    def _outlive_briefly(self) -> None:
        # Forked data workers keep the pipe open after the parent's death, so watch its id as well.
        while not self._gone.wait(POLL_SECONDS):
            if os.name == "posix" and os.getppid() != self.orders["parent"]:
                break
        self.writing_is_over.set()
        limit = monotonic() + self.orders["deadline"]
        self.claims.were_requested()  # an old request may be of a helper that is gone
        while monotonic() < limit and not self.claims.were_requested():
            sleep(POLL_SECONDS)
        os._exit(1)


def _secrets_in(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _secrets_in(value)
        elif is_secret_name(name):
            items = value if isinstance(value, list) else [value]
            yield from (item for item in items if isinstance(item, str) and len(item) > 3)
