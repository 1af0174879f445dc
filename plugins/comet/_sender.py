"""What the online and the offline sender share: how events become Comet's points. Runs in the helper."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from trainhooks import Run, get_logger, hookimpl

from . import _sdk, _wire
from ._wire import Point

# A name set in mid-run reaches the helper as a param of this name.
NAME_PARAM = "comet/experiment_name"
MAX_NAME_CHARS = 100
MAX_VALUE_CHARS = 1_000

log = get_logger("comet")


class Sender:
    """Collects `metrics`, `params` and `others`, for a subclass's `flush` to take."""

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
    ) -> None:
        _wire.take_over_process()
        self.key, self.workspace, self.project_name = experiment_key, workspace, project_name
        self.tags = tags or []
        self.metrics: list[Point] = []
        self.params: list[Point] = []
        self.others: dict[str, Any] = {"Name": experiment_name} if experiment_name else {}
        self._online = online
        self.sdk_options = sdk_options or {}
        _sdk.check_sdk_options(self.sdk_options)

    @hookimpl
    def on_params(self, run: Run, params: Mapping[str, Any]) -> None:
        for name, value in params.items():
            if name == NAME_PARAM:
                self.others["Name"] = value
                continue
            if isinstance(value, list | dict):
                value = json.dumps(value, ensure_ascii=False)
            if isinstance(value, str) and len(value) > MAX_VALUE_CHARS:
                log.warning("param cut to Comet's 1,000 characters; the journal has all of it", param=name)
                value = value[:MAX_VALUE_CHARS]
            self.params.append(Point(_fit(name), value, run.iteration, run.epoch, milliseconds(run)))

    def points(
        self, run: Run, metrics: Mapping[str, float], stage: str, iteration: int, epoch: int
    ) -> list[Point]:
        moment = milliseconds(run)
        return [Point(_fit(f"{stage}/{n}"), value, iteration, epoch, moment) for n, value in metrics.items()]

    def note_end(self, run: Run, status: str, error: BaseException | None) -> str | None:
        """Note how the run ended, and return the text of its crash, if it was one."""
        self.others[f"{run.kind}/status"] = status
        if run.stop_reason:
            self.others[f"{run.kind}/stop_reason"] = run.stop_reason[:MAX_VALUE_CHARS]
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


def _fit(name: str) -> str:
    """Comet cuts a long name, which would merge two that start alike."""
    if len(name) <= MAX_NAME_CHARS:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return f"{name[: MAX_NAME_CHARS - 9]}~{digest}"
