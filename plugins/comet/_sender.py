"""What the online and the offline sender share: how events become Comet's points. Runs in the helper."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from trainhooks import Charts, Run, get_logger, hookimpl
from trainhooks.specs import Scope

from . import _sdk, _wire
from ._assets import as_asset
from ._wire import Asset, Point

# A name set in mid-run reaches the helper as a param of this name.
NAME_PARAM = "comet/experiment_name"
SUPERSEDED_TAG, SUPERSEDED_BY = "superseded", "superseded_by"
MAX_NAME_CHARS = 100
MAX_VALUE_CHARS = 1_000

log = get_logger("comet")


class Sender(Charts):
    """Fills outboxes, which a subclass's `send_` methods empty."""

    def __init__(
        self,
        *,
        experiment_key: str,
        online: bool,
        workspace: str | None = None,
        project_name: str | None = None,
        experiment_name: str | None = None,
        tags: list[str] | None = None,
        sdk_options: dict[str, Any] | None = None,
        batch_size: int = _wire.MAX_BATCH,
        **charts: Any,
    ) -> None:
        super().__init__(**charts)
        _wire.take_over_process()
        self.job, self.workspace, self.project_name = experiment_key, workspace, project_name
        self.tags = tags or []
        self._others = self.outbox(lambda items: self.send_other(*items[0]), 1)
        self._params = self.outbox(self.send_params, _wire.MAX_BATCH)
        self._metrics = self.outbox(self.send_metrics, batch_size)
        self._assets = self.outbox(lambda items: self._send_artifact(*items[0]), 1)
        if experiment_name:
            self.add_other("Name", experiment_name)
        self._online = online
        self.sdk_options = sdk_options or {}
        _sdk.check_sdk_options(self.sdk_options)

    @property
    def key(self) -> str:
        return self.line(self.job).key

    def send_other(self, name: str, value: object) -> str | None:
        raise NotImplementedError

    def send_params(self, points: list[Point]) -> str | None:
        raise NotImplementedError

    def send_metrics(self, points: list[Point]) -> str | None:
        raise NotImplementedError

    def send_asset(self, asset: Asset) -> str | None:
        raise NotImplementedError

    @hookimpl
    def on_params(self, run: Run, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            if name == NAME_PARAM:
                self.add_other("Name", value)
                continue
            if isinstance(value, list | dict):
                value = json.dumps(value, ensure_ascii=False)
            if isinstance(value, str) and len(value) > MAX_VALUE_CHARS:
                log.warning("param cut to Comet's 1,000 characters; the journal has all of it", param=name)
                value = value[:MAX_VALUE_CHARS]
            self._params.add(name, _point(name, value, self.moment(run)))

    def add_metrics(self, metrics: Mapping[str, float], at: Charts.Moment, scope: Scope) -> None:
        self.add_points(self.admit([_point(name, value, at) for name, value in metrics.items()], at, scope))

    def admit(self, points: list[Point], at: Charts.Moment, scope: Scope) -> list[Point]:
        """The points to send."""
        return points

    def add_points(self, points: list[Point]) -> None:
        for point in points:
            self._metrics.add(point.name, point)

    def add_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> None:
        self._assets.add(name, (name, kind, path, at))

    def add_other(self, name: str, value: object) -> None:
        self._others.add(name, (name, value))

    def note_end(self, run: Run, status: str, error: BaseException | None) -> str | None:
        """Note how the run ended, and return the text of its crash, if it was one."""
        self.add_other(f"{run.kind}/status", status)
        if run.stop_reason:
            self.add_other(f"{run.kind}/stop_reason", run.stop_reason[:MAX_VALUE_CHARS])
        if status in ("completed", "stopped"):
            return None
        return (f"{type(error).__name__}: {error}" if error else status)[:MAX_VALUE_CHARS]

    def _send_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> str | None:
        if not os.path.isfile(path):
            return "its file is gone"
        with as_asset(name, kind, path, at) as asset:
            return self.send_asset(asset)

    def start_sdk(self, directory: str, api_key: str | None = None) -> Any:
        """An SDK experiment that gathers what `sdk_options` ask for: code, git and machine details."""
        # The helper's own arguments and output are of no interest, and `log_code` names the user's script.
        own = {"log_code": False, "parse_args": False, "auto_output_logging": False}
        experiment = _sdk.start_experiment(
            {**self.sdk_options, **own, "offline_directory": directory},
            api_key=api_key,
            experiment_key=self.key,
            online=self._online,
            workspace=self.workspace,
            project_name=self.project_name,
        )
        if isinstance(script := self.sdk_options.get("log_code"), str):
            experiment.log_code(file_name=script)
        return experiment


def milliseconds(run: Run) -> int:
    return int(run.time * 1000)


def _point(name: str, value: Any, at: Charts.Moment) -> Point:
    return Point(_fit(name), value, at.step, at.epoch, int(at.time * 1000))


def _fit(name: str) -> str:
    """Comet cuts a long name, which would merge two that start alike."""
    if len(name) <= MAX_NAME_CHARS:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{name[: MAX_NAME_CHARS - 9]}~{digest}"
