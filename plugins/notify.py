"""`notify`: a message at a run's end, from a helper process that outlives a killed run."""

from __future__ import annotations

import logging
import os
import platform
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainhooks import ConfigError, Relay, Run, hookimpl, require_extra
from trainhooks.support import checked, describe, duration

__all__ = ["Notify"]

START_SECONDS = 10.0
_MAX_METRICS = 20
_MAX_ERROR_CHARS = 500
_KINDS = {"completed": "success", "stopped": "success", "interrupted": "warning", "failed": "failure"}
# How chat services begin a mention. `recall@5` is none.
_MENTION = r"(?i)(?<!\w)@|@(?=\D)|<(?=!|at\b|users/)"


class Notify(Relay):
    """Sends a run's status, error and last metrics when it ends, also if its process was killed.

    Args:
        urls: Apprise's URLs, one or a list. They are secrets. By default from `APPRISE_URLS`.
        journal_dir: Where the journals go.
        deadline: For how many seconds after the end a message is tried.
    """

    @checked
    def __init__(
        self,
        urls: str | Sequence[str] | None = None,
        *,
        journal_dir: str | os.PathLike[str] = ".trainhooks",
        deadline: float = 30.0,
    ) -> None:
        require_extra("notify", "apprise")
        urls = urls or os.environ.get("APPRISE_URLS", "").split()
        if not urls:
            raise ConfigError("notify needs Apprise URLs: set urls or APPRISE_URLS")
        self._urls = [urls] if isinstance(urls, str) else list(urls)
        super().__init__(_Messenger, directory=journal_dir, deadline=deadline, start_timeout=START_SECONDS)

    def options_for_helper(self) -> dict[str, Any]:
        # Under this name, the relay keeps them out of its log lines and its resume command.
        return {"apprise_credentials": self._urls}


class _Messenger:
    """Runs in the helper."""

    def __init__(self, *, apprise_credentials: list[str]) -> None:
        import apprise

        logging.getLogger("apprise").disabled = True  # its lines hold parts of the URLs
        self._waiting = {}
        for number, url in enumerate(apprise_credentials, 1):
            service = apprise.Apprise(url)
            if not service:
                raise ConfigError(
                    f"Apprise cannot use URL {number}: check it against Apprise's list of services"
                )
            for destination in service:
                # A service refuses a message that is too long, and by default Apprise sends it as it is.
                if destination.overflow_mode == apprise.OverflowMode.UPSTREAM:
                    destination.overflow_mode = apprise.OverflowMode.TRUNCATE
            self._waiting[number] = service
        self._metrics: dict[tuple[str, str], float] = {}

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._started = run.time

    @hookimpl
    def on_metrics(self, metrics: Mapping[str, float], stage: str) -> None:
        self._metrics.update(((stage, name), value) for name, value in metrics.items())

    def flush(self) -> bool:
        """Nothing has arrived before the end, so a second helper must hear the run from its start."""
        return False

    @hookimpl
    def on_run_end(self, run: Run, status: str, error: BaseException | None) -> None:
        title = _harmless(f"{run.name or run.id[:8]}: {run.kind} {status}")
        body = _harmless(self._body(run, status, error))
        # When this is tried again, those who have the message do not get it twice.
        self._waiting = {
            number: service
            for number, service in self._waiting.items()
            if not service.notify(title=title, body=body, notify_type=_KINDS[status], body_format="text")
        }
        if self._waiting:
            raise ConnectionError(f"the message did not reach URL {', '.join(map(str, self._waiting))}")

    def _body(self, run: Run, status: str, error: BaseException | None) -> str:
        lines = [
            f"Run {run.id[:8]} on {platform.node()}: {status} at iteration {run.iteration:,}, "
            f"epoch {run.epoch:,}, after {duration(run.time - self._started)}."
        ]
        if error is not None:
            lines.append(describe(error)[:_MAX_ERROR_CHARS])
        elif status == "interrupted":
            lines.append("It gave no reason, so its process was most likely killed.")
        if run.stop_reason:
            lines.append(f"Stop requested: {run.stop_reason[:_MAX_ERROR_CHARS]}")
        keys = sorted(self._metrics, key=lambda key: (key[0] == "system", "loss" not in key[1]))
        lines += [f"{stage}/{name} = {self._metrics[stage, name]:.6g}" for stage, name in keys[:_MAX_METRICS]]
        if len(keys) > _MAX_METRICS:
            lines.append(f"and {len(keys) - _MAX_METRICS:,} more metrics")
        return "\n".join(lines)


def _harmless(text: str) -> str:
    """An error may quote training data. A space of no width keeps an `@everyone` in it from ringing."""
    return re.sub(_MENTION, "\\g<0>\u200b", text.encode(errors="backslashreplace").decode())
