"""`TensorBoard`, as the training process sees it."""

from __future__ import annotations

import os
from typing import Any, Literal

from trainhooks import Charts, ConfigError, Relay, Run, hookimpl, require_extra

from ._writer import Writer


class TensorBoard(Relay):
    """Writes one TensorBoard run for each job, in `log_dir/job` or `log_dir/name/job`.

    Args:
        log_dir: The folder for `tensorboard --logdir`. The journals go in its folder `journals`.
        job: The TensorBoard run's name. By default a random one, which a checkpoint carries.
        name: A folder for the run. By default the name of the `Hooks`, unless `job` is given.
        stage_prefix: Whether a name is `stage/name`, or stays as it was logged.
        axis: Whether charts count batches (`iteration`) or updates (`step`).
        deadline: How many seconds the end of a run waits for delivery.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "tensorboard",
        *,
        job: str | None = None,
        name: str | None = None,
        stage_prefix: bool = True,
        axis: Literal["iteration", "step"] = "iteration",
        deadline: float = 30.0,
    ) -> None:
        require_extra("tensorboard", "tensorboard")
        if not isinstance(log_dir, str | os.PathLike) or "://" in os.fspath(log_dir):
            raise ConfigError("TensorBoard's 'log_dir' must be a path on this machine")
        self._log_dir = os.path.abspath(os.path.expanduser(log_dir))
        self._name, self._takes_name = name, name is None and job is None
        self._charts = Charts(stage_prefix=stage_prefix, axis=axis)
        super().__init__(
            Writer, directory=os.path.join(self._log_dir, "journals"), deadline=deadline, job=job
        )

    def options_for_helper(self) -> dict[str, Any]:
        return {
            "log_dir": self._log_dir,
            "job": self.job,
            **({} if self._name is None else {"name": str(self._name)}),
            "stage_prefix": self._charts.stage_prefix,
            "axis": self._charts.axis,
        }

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if self._takes_name:
            self._name = run.name
        super().on_run_start(run)
