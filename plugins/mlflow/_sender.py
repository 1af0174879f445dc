"""Sends a run to MLflow. Runs in the helper."""

from __future__ import annotations

import functools
import hashlib
import json
import logging
import os
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

from trainhooks import Charts, ConfigError, Run, get_logger, hookimpl
from trainhooks.specs import Scope, Status

from ._artifacts import log_artifact

SQLITE = re.compile(r"(?P<scheme>sqlite(\+\w+)?:///)(?P<path>[^?]+)(?P<query>.*)")
_JOB_TAG, _FORK_TAG, _SUPERSEDED_TAG = "trainhooks.job", "trainhooks.fork", "trainhooks.superseded_by"
_STATUS = {"completed": "FINISHED", "stopped": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
# A proxy's answer and a database's own refusal have no error code that tells them from a passing fault.
_REFUSAL = re.compile(r"error code 4(00|13)\b|\bDataError\b")
_MAX_NAME_CHARS = 250
_MAX_VALUE_CHARS = 6_000
_MAX_BATCH = {"params": 100, "tags": 100, "metrics": 1_000}

log = get_logger("mlflow")


class Sender(Charts):
    """The client's calls return once the store has the data, and may be repeated."""

    def __init__(
        self,
        *,
        job: str,
        tracking_uri: str,
        experiment_name: str | None = None,
        experiment_id: str | None = None,
        run_id: str | None = None,
        run_name: str | None = None,
        tags: dict[str, str] | None = None,
        default_store: bool = True,
        **charts: Any,
    ) -> None:
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # the relay does the retrying
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        if found := SQLITE.fullmatch(tracking_uri):
            # A store keeps artifacts in `./mlruns`. Let that be beside it, wherever the helper was started.
            os.makedirs(folder := os.path.dirname(found["path"]), exist_ok=True)
            os.chdir(folder)
        from mlflow import MlflowClient, entities

        logging.disable(logging.INFO)  # a new store tells of each table that it makes
        super().__init__(**charts)
        self._connect, self._entities = MlflowClient, entities
        self._job, self._uri, self._given_run = job, tracking_uri, run_id
        self._experiment_name, self._experiment_id = experiment_name, experiment_id
        self._run_name, self._tags = run_name, {**(tags or {}), _JOB_TAG: job}
        self._batches = {
            kind: self.outbox(functools.partial(self._send_batch, kind), size)
            for kind, size in _MAX_BATCH.items()
        }
        self._artifacts = self.outbox(lambda items: self._send_artifact(*items[0]), 1)

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        try:
            self._client = self._connect(self._uri)
        except Exception as error:
            if type(error).__name__.startswith("Unsupported") or isinstance(error, ImportError):
                raise ConfigError(f"MLflow cannot use this tracking_uri: {error}") from None
            raise
        ours = self._find_run(run)
        self._run_id, self._params = ours.info.run_id, dict(ours.data.params)
        self._client.update_run(self._run_id, status="RUNNING")

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        for given, value in params.items():
            name, text = _fit(given), value if isinstance(value, str) else json.dumps(value)
            if len(text) > _MAX_VALUE_CHARS:
                log.warning("param cut to MLflow's 6,000 characters; the journal has all of it", param=given)
            text = text.encode(errors="backslashreplace").decode()[:_MAX_VALUE_CHARS]
            if name not in self._params:
                self._params[name] = text
                self._batches["params"].add(given, self._entities.Param(name, text))
            elif self._params[name] != text:
                log.warning("MLflow keeps a param's first value, so the new one goes in a tag", param=given)
                self._batches["tags"].add(given, self._entities.RunTag(_fit(f"latest/{name}"), text))

    def add_metrics(self, metrics: Mapping[str, float], at: Charts.Moment, scope: Scope) -> None:
        for name, value in metrics.items():
            self._batches["metrics"].add(name, self._entities.Metric(_fit(name), value, _ms(at), at.step))

    def add_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> None:
        self._artifacts.add(name, (_fit(name), kind, path, at))

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        super().on_run_end(run, status, error)
        self._client.set_terminated(self._run_id, _STATUS[status], _ms(run))

    def _find_run(self, run: Run) -> Any:
        client, line = self._client, self.line(self._job)
        if self._given_run:
            given = _existing(client.get_run, self._given_run, "run_id (or MLFLOW_RUN_ID)")
            client.set_tag(self._given_run, _JOB_TAG, self._job)
            if line.key == self._job:
                return given
        experiment = given.info.experiment_id if self._given_run else self._find_experiment()
        earlier = client.search_runs([experiment], f"tags.`{_JOB_TAG}` = '{self._job}'")
        by_key = {one.data.tags.get(_FORK_TAG, self._job): one for one in reversed(earlier)}
        old = by_key.get(line.supersedes)
        if (ours := by_key.get(line.key)) is None:
            tags = self._tags if line.key == self._job else {**self._tags, _FORK_TAG: line.key}
            ours = client.create_run(
                experiment, _ms(run), tags, self._run_name or (old and old.info.run_name)
            )
        if old:
            client.set_tag(old.info.run_id, _SUPERSEDED_TAG, ours.info.run_id)
        return ours

    def _find_experiment(self) -> str:
        client = self._client
        if self._experiment_id is not None:
            found = _existing(
                client.get_experiment, self._experiment_id, "experiment_id (or MLFLOW_EXPERIMENT_ID)"
            )
        elif not (found := client.get_experiment_by_name(self._experiment_name)):
            return str(client.create_experiment(self._experiment_name))
        if found.lifecycle_stage != "active":
            raise ConfigError(f"the experiment {found.name!r} is deleted: restore it, or choose another name")
        return str(found.experiment_id)

    def _send_batch(self, kind: str, items: list[Any]) -> str | None:
        return self._refusal_of(
            lambda: self._client.log_batch(self._run_id, synchronous=True, **{kind: items})
        )

    def _send_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> str | None:
        if not os.path.isfile(path):
            return "its file is gone"
        try:
            return self._refusal_of(lambda: log_artifact(self._client, self._run_id, name, kind, path, at))
        except (ImportError, PermissionError) as error:  # such as no client for the artifact store
            return f"{type(error).__name__}: {error}"

    def _refusal_of(self, send: Callable[[], object]) -> str | None:
        from mlflow.exceptions import MlflowException

        try:
            send()
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE" and not _REFUSAL.search(str(error)):
                raise
            if self._client.get_run(self._run_id).info.lifecycle_stage != "active":
                raise ConfigError(f"the run {self._run_id} is deleted: restore it") from None
            return str(error)[:300]
        return None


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


def _fit(name: str) -> str:
    """MLflow refuses most signs in a name, and odd paths. The digest keeps changed names apart."""
    is_plain_path = posixpath.normpath(name) == name and not name.startswith((".", "/"))
    if is_plain_path and len(name) <= _MAX_NAME_CHARS and re.fullmatch(r"[/\w.\- ]+", name):
        return name
    parts = [re.sub(r"[^\w\- ]", "_", part) or "_" for part in name.split("/")]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{'/'.join(parts)[: _MAX_NAME_CHARS - 9]}-{digest}"
