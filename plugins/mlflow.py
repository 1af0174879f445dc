"""`mlflow`: params and metrics into an MLflow run, from a helper process."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from trainhooks import ConfigError, Relay, Run, get_logger, hookimpl, require_extra

__all__ = ["MLflow"]

_JOB_TAG = "trainhooks.job"
_STATUS = {"completed": "FINISHED", "stopped": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_MAX_NAME_CHARS = 250
_MAX_VALUE_CHARS = 6_000

log = get_logger("mlflow")


class MLflow(Relay):
    """Logs to one MLflow run for each job.

    Args:
        tracking_uri: A server or a store. By default `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`.
        experiment_name: Created if it is missing. By default `MLFLOW_EXPERIMENT_NAME`, or else `Default`.
        run_name: The name of a new run.
        tags: The tags of a new run.
        job: What ties runs to one MLflow run. By default a random name, which a checkpoint carries.
        journal_dir: Where the journals go.
        deadline: How many seconds the end of a run waits for delivery.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment_name: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
        job: str | None = None,
        journal_dir: str | os.PathLike[str] = ".trainhooks",
        deadline: float = 30.0,
    ) -> None:
        require_extra("mlflow", "mlflow")
        if not isinstance(tags, Mapping | None):
            raise ConfigError('MLflow\'s \'tags\' must be a mapping, as in tags={"team": "vision"}')
        uri = str(tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db")
        if uri.startswith("sqlite:///"):  # the resume command must work from any folder
            uri = f"sqlite:///{os.path.abspath(uri.removeprefix('sqlite:///'))}"
        self._settings = {
            "tracking_uri": uri,
            "experiment_name": experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default",
            "run_name": run_name,
            "tags": {str(name): str(value) for name, value in (tags or {}).items()},
        }
        super().__init__(_Sender, directory=journal_dir, deadline=deadline, job=job)

    def options_for_helper(self) -> dict[str, Any]:
        return {"job": self.job, **{name: value for name, value in self._settings.items() if value}}


class _Sender:
    """Runs in the helper. The client's calls return once the store has the data, and may be repeated."""

    def __init__(
        self,
        *,
        job: str,
        tracking_uri: str,
        experiment_name: str,
        run_name: str | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # the relay does the retrying
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient, entities

        logging.disable(logging.INFO)  # a new store tells of each table that it makes
        self._connect, self._entities = MlflowClient, entities
        self._job, self._uri, self._experiment_name = job, tracking_uri, experiment_name
        self._run_name, self._tags = run_name, {**(tags or {}), _JOB_TAG: job}
        self._pending: dict[str, list[Any]] = {"metrics": [], "params": [], "tags": []}

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        try:
            self._client = client = self._connect(self._uri)
        except Exception as error:
            if type(error).__name__.startswith("Unsupported") or isinstance(error, ImportError):
                raise ConfigError(f"MLflow cannot use this tracking_uri: {error}") from None
            raise
        found = client.get_experiment_by_name(self._experiment_name)
        if found and found.lifecycle_stage != "active":
            raise ConfigError(f"the experiment {found.name!r} is deleted: restore it, or choose another name")
        experiment = found.experiment_id if found else client.create_experiment(self._experiment_name)
        earlier = client.search_runs([experiment], f"tags.`{_JOB_TAG}` = '{self._job}'", max_results=1)
        ours = earlier[0] if earlier else client.create_run(experiment, _ms(run), self._tags, self._run_name)
        self._run_id, self._params = ours.info.run_id, dict(ours.data.params)
        client.update_run(self._run_id, status="RUNNING")

    @hookimpl
    def on_params(self, params: Mapping[str, Any]) -> None:
        for given, value in params.items():
            name, text = _fit(given), value if isinstance(value, str) else json.dumps(value)
            if len(text) > _MAX_VALUE_CHARS:
                log.warning("param cut to MLflow's 6,000 characters; the journal has all of it", param=given)
            text = text.encode(errors="backslashreplace").decode()[:_MAX_VALUE_CHARS]
            if name not in self._params:
                self._params[name] = text
                self._pending["params"].append(self._entities.Param(name, text))
            elif self._params[name] != text:
                log.warning("MLflow keeps a param's first value, so the new one goes in a tag", param=given)
                self._pending["tags"].append(self._entities.RunTag(_fit(f"latest/{name}"), text))

    @hookimpl
    def on_metrics(self, run: Run, metrics: Mapping[str, float], stage: str, iteration: int) -> None:
        self._pending["metrics"] += [
            self._entities.Metric(_fit(f"{stage}/{name}"), value, _ms(run), iteration)
            for name, value in metrics.items()
        ]

    def flush(self) -> None:
        for kind, pending in self._pending.items():
            if pending:
                self._client.log_batch(self._run_id, synchronous=True, **{kind: pending})
                pending.clear()

    @hookimpl
    def on_run_end(self, run: Run, status: str) -> None:
        self._client.set_terminated(self._run_id, _STATUS[status], _ms(run))


def _ms(run: Run) -> int:
    return int(run.time * 1000)


def _fit(name: str) -> str:
    """MLflow refuses most signs in a name, and odd paths. The digest keeps changed names apart."""
    is_plain_path = posixpath.normpath(name) == name and not name.startswith((".", "/"))
    if is_plain_path and len(name) <= _MAX_NAME_CHARS and re.fullmatch(r"[/\w.\- ]+", name):
        return name
    parts = [re.sub(r"[^\w\- ]", "_", part) or "_" for part in name.split("/")]
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return f"{'/'.join(parts)[: _MAX_NAME_CHARS - 9]}-{digest}"
