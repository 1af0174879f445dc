"""Sends a run to MLflow. Runs in the helper."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from trainhooks import Charts, ConfigError, Run, Sender, get_logger, hookimpl
from trainhooks.specs import Scope, Status

from ._artifacts import log_artifact
from ._names import Names, fit

SQLITE = re.compile(r"(?P<scheme>sqlite(\+\w+)?:///)(?P<path>[^?]+)(?P<query>.*)")
_JOB_TAG = "trainhooks.job"
_FORK_TAG = "trainhooks.fork"
_SUPERSEDED_TAG = "trainhooks.superseded_by"
_STATUS = {"completed": "FINISHED", "stopped": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
# A proxy's answer and a database's own refusal have no error code that tells them from a passing fault.
_REFUSAL = re.compile(r"error code 4(00|13)\b|\b4(00|13) Client Error|\bDataError\b")
_MAX_VALUE_CHARS = 6_000

log = get_logger("mlflow")


class MLflowSender(Sender):
    """The client's calls return once the store has the data, and may be repeated."""

    def __init__(self, **options: Any) -> None:
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # the relay does the retrying
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        if found := SQLITE.fullmatch(options["tracking_uri"]):
            # A store keeps artifacts in `./mlruns`. Let that be beside it, wherever the helper was started.
            os.makedirs(os.path.dirname(found["path"]), exist_ok=True)
            os.chdir(os.path.dirname(found["path"]))
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        logging.getLogger("alembic").setLevel(
            logging.WARNING
        )  # a new store tells of each table that it makes
        super().__init__(**options)
        self._mlflow = mlflow
        self._param_box = self.side_outbox(functools.partial(self._send_batch, "params"), 100)
        self._tag_box = self.side_outbox(functools.partial(self._send_batch, "tags"), 100)
        self._metric_box = self.outbox(functools.partial(self._send_batch, "metrics"), 1_000)

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        try:
            self._client = self._mlflow.MlflowClient(self.options["tracking_uri"])
        except Exception as error:
            if type(error).__name__.startswith("Unsupported") or isinstance(error, ImportError):
                raise ConfigError(f"MLflow cannot use this tracking_uri: {error}") from None
            raise
        self._line = self.line(self.options["job"])
        ours = self._find_run(run)
        self._run_id = ours.info.run_id
        self._params = dict(ours.data.params)
        are_files = self.options["tracking_uri"].startswith(("file:", os.sep))
        self._param_names = Names(self._params, are_files=are_files)
        self._metric_names = Names(ours.data.metrics, are_files=are_files)
        if not self._line.newer_status:
            self._client.update_run(self._run_id, status="RUNNING")

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        entities = self._mlflow.entities
        for given, value in params.items():
            name = self._param_names[given]
            text = self.param_text(given, value, _MAX_VALUE_CHARS)
            if name not in self._params:
                self._params[name] = text
                self._param_box.add(given, entities.Param(name, text))
            elif self._params[name] != text:
                log.warning("MLflow keeps a param's first value, so the new one goes in a tag", param=given)
                self._tag_box.add(given, entities.RunTag(fit(f"latest/{name}"), text))

    def add_metrics(self, metrics: Mapping[str, float], at: Charts.Moment, scope: Scope) -> None:
        for name, value in metrics.items():
            metric = self._mlflow.entities.Metric(self._metric_names[name], value, _ms(at), at.step)
            self._metric_box.add(name, metric)

    def send_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> None:
        log_artifact(self._client, self._run_id, fit(name), kind, path, at)

    def refusal(self, error: Exception) -> str | None:
        # The first two are for an artifact store that has no client here, or cannot be written from here.
        is_refusal = isinstance(error, ImportError | PermissionError) or _REFUSAL.search(str(error))
        if not is_refusal and getattr(error, "error_code", None) != "INVALID_PARAMETER_VALUE":
            return None
        if self._client.get_run(self._run_id).info.lifecycle_stage != "active":
            raise ConfigError(f"the run {self._run_id} is deleted: restore it") from None
        return str(error)

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        super().on_run_end(run, status, error)
        if not self._line.newer_status:
            self._client.set_terminated(self._run_id, _STATUS[status], _ms(run))

    def _find_run(self, run: Run) -> Any:
        client, line = self._client, self._line
        job = self.options["job"]
        given = None
        if run_id := self.options.get("run_id"):
            given = _existing(client.get_run, run_id, "run_id (or MLFLOW_RUN_ID)")
            client.set_tag(run_id, _JOB_TAG, job)
            if line.key == job:
                return given
        experiment = given.info.experiment_id if given else self._find_experiment()
        earlier = client.search_runs([experiment], f"tags.`{_JOB_TAG}` = '{job}'")
        by_key = {one.data.tags.get(_FORK_TAG, job): one for one in reversed(earlier)}
        old = by_key.get(line.supersedes)
        ours = by_key.get(line.key)
        if ours is None:
            tags = {**self.options["tags"], _JOB_TAG: job} | (
                {} if line.key == job else {_FORK_TAG: line.key}
            )
            name = self.options.get("run_name") or (old and old.info.run_name)
            ours = client.create_run(experiment, _ms(run), tags, name and str(name))
        if old:
            client.set_tag(old.info.run_id, _SUPERSEDED_TAG, ours.info.run_id)
        return ours

    def _find_experiment(self) -> str:
        client = self._client
        name = str(self.options.get("experiment_name", "Default"))
        if "experiment_id" in self.options:
            option = "experiment_id (or MLFLOW_EXPERIMENT_ID)"
            found = _existing(client.get_experiment, str(self.options["experiment_id"]), option)
        elif not (found := client.get_experiment_by_name(name)):
            return str(client.create_experiment(name))
        if found.lifecycle_stage != "active":
            raise ConfigError(f"the experiment {found.name!r} is deleted: restore it, or choose another name")
        return str(found.experiment_id)

    def _send_batch(self, kind: str, items: list[Any]) -> None:
        self._client.log_batch(self._run_id, synchronous=True, **{kind: items})


def _existing(get: Callable[[str], Any], key: str, option: str) -> Any:
    from mlflow.exceptions import MlflowException

    try:
        return get(key)
    except MlflowException as error:
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            raise ConfigError(f"MLflow does not know {key!r}: check {option}") from None
        raise


def _ms(when: Run | Charts.Moment) -> int:
    return int(when.time * 1000)
