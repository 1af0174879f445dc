"""`TensorBoard`, as the training process sees it."""

from __future__ import annotations

import os
from typing import Annotated, Literal

from trainhooks import Tracker, require_extra
from trainhooks.support import Rule, checked

from ._writer import Writer

_LOCAL = Rule(lambda path: "://" not in os.fspath(path), "a path on this machine")


class TensorBoard(Tracker):
    """Writes one TensorBoard run for each job, in `log_dir/job` or `log_dir/name/job`.

    Args:
        log_dir: The folder for `tensorboard --logdir`. The journals go in its folder `journals`.
        job: The TensorBoard run's name. By default the job's id.
        name: A folder for the run. By default the name of the `Hooks`, unless `job` is given.
        stage_prefix: Whether a name is `stage/name`, or stays as it was logged.
        axis: Whether charts count batches (`iteration`) or updates (`step`).
        deadline: How many seconds the end of a run waits for delivery.
    """

    @checked
    def __init__(
        self,
        log_dir: Annotated[str | os.PathLike[str], _LOCAL] = "tensorboard",
        *,
        job: str | None = None,
        name: str | float | None = None,
        stage_prefix: bool = True,
        axis: Literal["iteration", "step"] = "iteration",
        deadline: float = 30.0,
    ) -> None:
        options = self.collect(locals())
        require_extra("tensorboard", "tensorboard", "google_crc32c")
        options["log_dir"] = os.path.abspath(os.path.expanduser(log_dir))
        super().__init__(Writer, options, directory=os.path.join(options["log_dir"], "journals"))
        self.name_option = None if job else "name"
