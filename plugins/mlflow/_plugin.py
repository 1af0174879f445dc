"""`MLflow`, as the training process sees it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Literal

from trainhooks import Charts, ConfigError, Relay, Run, hookimpl, redact, require_extra

from ._sender import SQLITE, Sender


class MLflow(Relay):
    """Logs to one MLflow run for each job.

    Args:
        tracking_uri: A server or a store. By default `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`.
        experiment_name: Created if it is missing. By default `MLFLOW_EXPERIMENT_NAME`, or else `Default`.
        experiment_id: An experiment that exists, in place of a name. By default `MLFLOW_EXPERIMENT_ID`.
        run_id: A run that exists, to log into. By default `MLFLOW_RUN_ID`.
        run_name: The name of a new run. By default that of the `Hooks`.
        tags: The tags of a new run.
        job: What ties runs to one MLflow run. By default a random name, which a checkpoint carries.
        stage_prefix: Whether a name is `stage/name`, or stays as it was logged.
        axis: Whether charts count batches (`iteration`) or updates (`step`).
        rewind: After a resume from behind the last logged point, `keep` the run or `fork` a new one.
        default_store: Whether to use `sqlite:///mlflow.db` if no URI is given.
        journal_dir: Where the journals go.
        deadline: How many seconds the end of a run waits for delivery.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment_name: str | None = None,
        experiment_id: str | None = None,
        run_id: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
        job: str | None = None,
        stage_prefix: bool = True,
        axis: Literal["iteration", "step"] = "iteration",
        rewind: Literal["keep", "fork"] = "keep",
        default_store: bool = True,
        journal_dir: str | os.PathLike[str] = ".trainhooks",
        deadline: float = 30.0,
    ) -> None:
        require_extra("mlflow", "mlflow")
        if not isinstance(tags, Mapping | None):
            raise ConfigError('MLflow\'s \'tags\' must be a mapping, as in tags={"team": "vision"}')
        uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not uri and not default_store:
            raise ConfigError("MLflow needs its tracking_uri: set MLFLOW_TRACKING_URI")
        if experiment_name is None and experiment_id is None:
            experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
            experiment_id = None if experiment_name else os.environ.get("MLFLOW_EXPERIMENT_ID")
        texts = {
            "tracking_uri": _absolute(str(uri or "sqlite:///mlflow.db")),
            "experiment_name": experiment_name or ("Default" if experiment_id in (None, "") else None),
            "experiment_id": experiment_id,
            "run_id": run_id or os.environ.get("MLFLOW_RUN_ID"),
            "run_name": run_name,
        }
        self._settings: dict[str, Any] = {n: str(text) for n, text in texts.items() if text not in (None, "")}
        if tags:
            self._settings["tags"] = {str(name): str(value) for name, value in tags.items()}
        if redact(uri := self._settings["tracking_uri"]) != uri:
            self._settings["default_store"] = False  # for the resume command, which leaves out such a URI
        self._charts = Charts(stage_prefix=stage_prefix, axis=axis, rewind=rewind)
        self._hooks_name: str | None = None
        super().__init__(Sender, directory=journal_dir, deadline=deadline, job=job)

    def options_for_helper(self) -> dict[str, Any]:
        return {
            "job": self.job,
            **({"run_name": self._hooks_name} if self._hooks_name else {}),
            **self._settings,
            **self._charts.options,
        }

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._hooks_name = run.name
        super().on_run_start(run)


def _absolute(uri: str) -> str:
    """The resume command must work from any folder."""
    if found := SQLITE.fullmatch(uri):
        return f"{found['scheme']}{os.path.abspath(found['path'])}{found['query']}"
    if uri.startswith("file:") and not uri.startswith("file:/"):
        return f"file:{os.path.abspath(uri.removeprefix('file:'))}"
    has_scheme = re.match(r"[\w+.-]{2,}:|databricks(-uc)?$", uri)
    return uri if has_scheme else os.path.abspath(os.path.expanduser(uri))
