"""What the trackers share: `Tracker` in the training process, and `Sender` in its helper."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from .._journal import artifacts
from .._journal.delivery import CHART_OPTIONS, Delivery
from .._runtime.run import Run
from .._values.logging import get_logger
from ..specs import hookimpl
from .charts import Charts
from .outbox import Outbox
from .past import Past
from .relay import Relay
from .supervisor import REPLACE_ME

_NO_OPTIONS = "self", "__class__"

log = get_logger("trainhooks")


class Tracker(Relay):
    """A relay that hands its constructor's arguments to a `Sender`, so that each is declared once.

    Args:
        sender: The helper's class.
        options: What `collect` returned. `job` and `deadline` among them are the relay's.
        directory: Where the journals go.
        start_timeout: As for `Relay`.
    """

    job_option = "job"  # the option that names the tracker's run
    name_option: str | None = "name"  # the one that is `Hooks(name=)` by default
    is_disabled = False

    def __init__(
        self, sender: type[Sender], options: dict[str, Any], *, directory: str, start_timeout: float = 0.0
    ) -> None:
        job = options.pop(self.job_option, None)
        deadline = options.pop("deadline")
        super().__init__(sender, directory=directory, deadline=deadline, start_timeout=start_timeout, job=job)
        self.options = options
        self._hooks_name: str | None = None

    @staticmethod
    def collect(arguments: Mapping[str, Any], **fallbacks: Any) -> dict[str, Any]:
        """The options that are set, from a constructor's `locals()` and else from `fallbacks`."""
        pairs = [*fallbacks.items(), *arguments.items()]
        return {name: value for name, value in pairs if value not in (None, "") and name not in _NO_OPTIONS}

    @property
    def key(self) -> str:
        """The tracker's run. It is `job`, until a resume forks a new one."""
        delivery = self._supervisor and self._supervisor.delivery
        return _key_of(str(self.path), self.job, delivery and (delivery.begun, delivery.diverged))

    def options_for_helper(self) -> dict[str, Any]:
        named = {self.name_option: self._hooks_name} if self.name_option and self._hooks_name else {}
        return {self.job_option: self.job, **named, **self.options}

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._hooks_name = run.name
        if not self.is_disabled:
            super().on_run_start(run)


class Sender(Charts):
    """A tracker's side in the helper. `options` has what the tracker collected.

    Override `add_metrics`, `send_artifact` and `refusal`.
    """

    # Whether artifacts travel beside the metrics, so that one which is slow or fails holds up nothing.
    is_remote = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**{name: options[name] for name in CHART_OPTIONS if name in options})
        self.options = options
        # By path. They are saved with the progress, which therefore need not wait for them.
        self._unsent: dict[str, list[Any]] = {}
        self._artifacts = self.side_outbox(self._send_unsent, 1, in_order=False)

    def send_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> None:
        """Return once the tracker has the file, and raise otherwise."""

    def side_outbox(
        self, send: Callable[[list[Any]], str | None], size: int, *, in_order: bool = True
    ) -> Outbox:
        """An outbox that the metrics do not wait for, if the tracker is remote."""
        outboxes = self._slow_outboxes if self.is_remote else self._outboxes
        outboxes.append(Outbox(send, size, self.refusal, in_order=in_order))
        return outboxes[-1]

    def restart(self) -> NoReturn:
        """End this helper, so that a new one goes on from the recorded progress."""
        os._exit(REPLACE_ME)

    def param_text(self, name: str, value: object, limit: int) -> str:
        """A param as text that fits the tracker."""
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if len(text) > limit:
            log.warning(f"param cut to {limit:,} characters; the journal has all of it", param=name)
        return text.encode(errors="backslashreplace").decode()[:limit]

    def add_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> None:
        if path not in self._unsent:
            self._unsent[path] = [name, kind, *at]
            self._artifacts.add(name, path)

    def flush(self) -> bool:
        is_complete = super().flush()
        return is_complete and all(box.is_empty for box in self._slow_outboxes if box is not self._artifacts)

    def _follow(self, past: Past) -> None:
        super()._follow(past)
        left = past.delivery.uploads
        past.delivery.uploads = self._unsent
        for path, (name, kind, *at) in left.items():
            # The folder may have moved since.
            inside = os.path.join(*path.split(os.sep)[-3:])
            self.add_artifact(name, kind, artifacts.resolve(past.own.path, inside), Charts.Moment(*at))

    def _send_unsent(self, paths: list[str]) -> str | None:
        (path,) = paths
        name, kind, *at = self._unsent[path]
        if not os.path.isfile(path):
            return "its file is gone"
        self.send_artifact(name, kind, path, Charts.Moment(*at))
        del self._unsent[path]
        return None


@functools.lru_cache(maxsize=16)
def _key_of(journal: str, job: str, progress: object) -> str:
    """`progress` changes whenever the helper may have forked."""
    delivery = Delivery.find(journal)
    return Past(journal, delivery, "keep").keys(job)[-1] if delivery and delivery.job == job else job
