"""What the online and the offline sender share: how events become Comet's points. Runs in the helper."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from trainhooks import Charts, Run, Sender, hookimpl
from trainhooks.specs import Scope

from . import _sdk, _wire
from ._assets import as_asset
from ._wire import Asset, Point

# A name set in mid-run reaches the helper as a param of this name.
NAME_PARAM = "comet/experiment_name"
SUPERSEDED_TAG = "superseded"
SUPERSEDED_BY = "superseded_by"
MAX_NAME_CHARS = 100
MAX_VALUE_CHARS = 1_000


class CometSender(Sender):
    """Fills outboxes, which a subclass's `send_` methods empty."""

    send_other: Callable[[str, object], None]
    send_params: Callable[[list[Point]], None]
    send_metrics: Callable[[list[Point]], None]
    send_asset: Callable[[Asset], None]

    def __init__(self, batch_size: int = _wire.MAX_BATCH, **options: Any) -> None:
        super().__init__(**options)
        _wire.take_over_process()
        self.where: dict[str, Any] = {name: options.get(name) for name in ("workspace", "project_name")}
        self.tags = options.get("tags", [])
        self.sdk_options = options.get("sdk_options", {})
        _sdk.check_sdk_options(self.sdk_options)
        self._others = self.outbox(lambda items: self.send_other(*items[0]), 1)
        self._params = self.side_outbox(self.send_params, _wire.MAX_BATCH)
        self._metrics = self.outbox(self.send_metrics, batch_size)
        if "experiment_name" in options:
            self.add_other("Name", options["experiment_name"])

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self.place = self.line(self.options["experiment_key"])

    @hookimpl
    def on_params(self, run: Run, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            if name == NAME_PARAM:
                self.add_other("Name", value)
                continue
            if isinstance(value, str | list | dict):
                value = self.param_text(name, value, MAX_VALUE_CHARS)
            self._params.add(name, _point(name, value, self.moment(run)))

    def add_metrics(self, metrics: Mapping[str, float], at: Charts.Moment, scope: Scope) -> None:
        self.add_points([_point(name, value, at) for name, value in metrics.items()], scope)

    def add_points(self, points: list[Point], scope: Scope) -> None:
        for point in points:
            self._metrics.add(point.name, point)

    def send_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> None:
        with as_asset(name, kind, path, at) as asset:
            self.send_asset(asset)

    def add_other(self, name: str, value: object) -> None:
        self._others.add(name, (name, value))

    def note_end(self, run: Run, status: str, error: BaseException | None) -> str | None:
        """Note how the run ended, and return the text of its crash, if it was one."""
        for name, text in (("status", status), ("stop_reason", run.stop_reason)):
            if text and not self.place.newer_status:
                self.add_other(f"{run.kind}/{name}", text[:MAX_VALUE_CHARS])
        if status in ("completed", "stopped"):
            return None
        return (f"{type(error).__name__}: {error}" if error else status)[:MAX_VALUE_CHARS]

    def start_sdk(self, directory: str, api_key: str | None = None) -> Any:
        """An SDK experiment that gathers what `sdk_options` ask for: code, git and machine details."""
        # The helper's own arguments and output are of no interest, and `log_code` names the user's script.
        own = {"log_code": False, "parse_args": False, "auto_output_logging": False}
        experiment = _sdk.start_experiment(
            {**self.sdk_options, **own, "offline_directory": directory},
            api_key=api_key,
            experiment_key=self.place.key,
            online=self.is_remote,
            **self.where,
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
