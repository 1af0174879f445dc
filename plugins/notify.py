"""`notify`: a message at a run's end, from a helper process that outlives a killed run."""

from __future__ import annotations

import logging
import os
import platform
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from trainhooks import ConfigError, Relay, Run, hookimpl, require_extra

__all__ = ["Notify"]

START_SECONDS = 10.0
_MAX_METRICS = 20
_MAX_ERROR_CHARS = 500
_KINDS = {"completed": "success", "stopped": "success", "interrupted": "warning", "failed": "failure"}


class Notify(Relay):
    """Sends a run's status, error and last metrics when it ends, also if its process was killed.

    Args:
        urls: Apprise's URLs, one or a list. They are secrets. By default from `APPRISE_URLS`.
        journal_dir: Where the journals go.
        deadline: For how many seconds after the end a message is tried.
    """

    def __init__(
        self,
        urls: str | Sequence[str] | None = None,
        *,
        journal_dir: str | os.PathLike[str] = ".trainhooks",
        deadline: float = 30.0,
    ) -> None:
        require_extra("notify", "apprise")
        urls = urls or os.environ.get("APPRISE_URLS", "").split()
        listed = [urls] if isinstance(urls, str) else urls
        if not (isinstance(listed, Sequence) and listed and all(isinstance(url, str) for url in listed)):
            raise ConfigError(
                "notify needs Apprise URLs, as text or a list of text: set urls or APPRISE_URLS"
            )
        self._urls = list(listed)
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
            self._waiting[number] = service = apprise.Apprise()
            if not service.add(url):
                raise ConfigError(
                    f"Apprise cannot use URL {number}: check it against Apprise's list of services"
                )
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
        title, body = _utf8(f"{run.name or run.id[:8]}: {run.kind} {status}"), self._body(run, status, error)
        # When this is tried again, those who have the message do not get it twice.
        self._waiting = {
            number: service
            for number, service in self._waiting.items()
            if not service.notify(title=title, body=body, notify_type=_KINDS[status], body_format="text")
        }
        if self._waiting:
            raise ConnectionError(f"the message did not reach URL {', '.join(map(str, self._waiting))}")

    def _body(self, run: Run, status: str, error: BaseException | None) -> str:
        duration = timedelta(seconds=round(run.time - self._started))
        lines = [
            f"Run {run.id[:8]} on {platform.node()}: {status} at iteration {run.iteration:,}, "
            f"epoch {run.epoch:,}, after {duration}."
        ]
        if error is not None:
            lines.append(f"{type(error).__name__}: {error}".removesuffix(": ")[:_MAX_ERROR_CHARS])
        elif status == "interrupted":
            lines.append("It gave no reason, so its process was most likely killed.")
        if run.stop_reason:
            lines.append(f"Stop requested: {run.stop_reason[:_MAX_ERROR_CHARS]}")
        keys = sorted(self._metrics, key=lambda key: (key[0] == "system", "loss" not in key[1]))
        lines += [f"{stage}/{name} = {self._metrics[stage, name]:.6g}" for stage, name in keys[:_MAX_METRICS]]
        if len(keys) > _MAX_METRICS:
            lines.append(f"and {len(keys) - _MAX_METRICS:,} more metrics")
        return _utf8("\n".join(lines))


def _utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
