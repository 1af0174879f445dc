"""`MLflow`, as the training process sees it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Literal

from trainhooks import ConfigError, Tracker, redact, require_extra
from trainhooks.support import checked

from ._sender import SQLITE, MLflowSender


class MLflow(Tracker):
    """Logs to one MLflow run for each job.

    Args:
        tracking_uri: A server or a store. By default `MLFLOW_TRACKING_URI`, or else `sqlite:///mlflow.db`.
        experiment_name: Created if it is missing. By default `MLFLOW_EXPERIMENT_NAME`, or else `Default`.
        experiment_id: An experiment that exists, in place of a name. By default `MLFLOW_EXPERIMENT_ID`.
        run_id: A run that exists, to log into. By default `MLFLOW_RUN_ID`.
        run_name: The name of a new run. By default that of the `Hooks`.
        tags: The tags of a new run.
        job: What ties runs to one MLflow run. By default the job's id.
        stage_prefix: Whether a name is `stage/name`, or stays as it was logged.
        axis: Whether charts count batches (`iteration`) or updates (`step`).
        rewind: After a resume from behind the last logged point, `keep` the run or `fork` a new one.
            `auto` forks only if the repeated values differ.
        default_store: Whether to use `sqlite:///mlflow.db` if no URI is given.
        journal_dir: Where the journals go.
        deadline: How many seconds the end of a run waits for delivery.
    """

    name_option = "run_name"

    @checked
    def __init__(
        self,
        tracking_uri: str | os.PathLike[str] | None = None,
        *,
        experiment_name: str | float | None = None,
        experiment_id: str | int | None = None,
        run_id: str | None = None,
        run_name: str | float | None = None,
        tags: Mapping[str, Any] | None = None,
        job: str | None = None,
        stage_prefix: bool = True,
        axis: Literal["iteration", "step"] = "iteration",
        rewind: Literal["auto", "keep", "fork"] = "auto",
        default_store: bool = True,
        journal_dir: str | os.PathLike[str] = ".trainhooks",
        deadline: float = 30.0,
    ) -> None:
        options = self.collect(
            locals(),
            tracking_uri=os.environ.get("MLFLOW_TRACKING_URI")
            or (default_store and "sqlite:///mlflow.db")
            or None,
            run_id=os.environ.get("MLFLOW_RUN_ID"),
            **(_experiment_of_environment() if experiment_name is None and experiment_id is None else {}),
        )
        require_extra("mlflow", "mlflow")
        if "tracking_uri" not in options:
            raise ConfigError("MLflow needs its tracking_uri: set MLFLOW_TRACKING_URI")
        uri = _absolute(os.fspath(options["tracking_uri"]))
        options["tracking_uri"] = uri
        options["default_store"] = redact(uri) == uri  # the resume command leaves out a URI with a password
        options["tags"] = {str(name): str(value) for name, value in (tags or {}).items()}
        super().__init__(MLflowSender, options, directory=options.pop("journal_dir"))
        self.job_is_given |= "run_id" in options


def _experiment_of_environment() -> dict[str, str | None]:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    return {"experiment_name": name} if name else {"experiment_id": os.environ.get("MLFLOW_EXPERIMENT_ID")}


def _absolute(uri: str) -> str:
    """The resume command must work from any folder."""
    if found := SQLITE.fullmatch(uri):
        return f"{found['scheme']}{os.path.abspath(found['path'])}{found['query']}"
    if uri.startswith("file:") and not uri.startswith("file:/"):
        return f"file:{os.path.abspath(uri.removeprefix('file:'))}"
    has_scheme = re.match(r"[\w+.-]{2,}:|databricks(-uc)?$", uri)
    return uri if has_scheme else os.path.abspath(os.path.expanduser(uri))
