"""`WandB`, as the training process sees it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Annotated, Literal

from trainhooks import Tracker, require_extra
from trainhooks.support import Rule, check_options, checked

from ._sender import WandBSender

_PROJECT = Rule(re.compile(r"[^/\\#?%:]{0,128}").fullmatch, "up to 128 characters, and none of / \\ # ? % :")
_TAG = Rule(lambda tag: 0 < len(str(tag)) <= 64, "text of 1 to 64 characters")


class WandB(Tracker):
    """Logs to one Weights & Biases run for each job. The SDK runs in a helper process.

    Args:
        project: By default `WANDB_PROJECT`.
        entity: The user or team. By default `WANDB_ENTITY`.
        name: The run's name. By default `WANDB_NAME`, or else that of the `Hooks`.
        tags: The run's tags. By default `WANDB_TAGS`.
        mode: By default `WANDB_MODE`, or else online if there is an API key, and offline if not.
        directory: Holds the folder `wandb`, with runs and journals. By default `WANDB_DIR`, or else `.`.
        job: The run's id. By default `WANDB_RUN_ID`, or else the job's id.
        stage_prefix: Whether a name is `stage/name`, or stays as it was logged.
        axis: Whether charts count batches (`iteration`) or updates (`step`).
        rewind: After a resume from behind the last logged point, `keep` the run or `fork` a new one.
            `auto` forks only if the repeated values differ.
        deadline: How many seconds the end of a run waits for delivery.
    """

    @checked
    def __init__(
        self,
        project: Annotated[str, _PROJECT] | None = None,
        *,
        entity: str | None = None,
        name: str | float | None = None,
        tags: Sequence[Annotated[str | float, _TAG]] | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        directory: str | os.PathLike[str] | None = None,
        job: str | None = None,
        stage_prefix: bool = True,
        axis: Literal["iteration", "step"] = "iteration",
        rewind: Literal["auto", "keep", "fork"] = "auto",
        deadline: float = 30.0,
    ) -> None:
        # What the environment says is fixed now, since the resume command may run in another.
        options = self.collect(
            locals(),
            **{
                option: os.environ.get(f"WANDB_{option.upper()}")
                for option in ("project", "entity", "name", "mode")
            },
            tags=[tag for tag in os.environ.get("WANDB_TAGS", "").split(",") if tag],
            directory=os.environ.get("WANDB_DIR") or ".",
            job=os.environ.get("WANDB_RUN_ID"),
        )
        require_extra("wandb", "wandb")
        check_options("WandB, by its WANDB_ variables", WandB, options)
        options["tags"] = [str(tag) for tag in options["tags"]]
        options["directory"] = os.path.abspath(os.path.expanduser(options["directory"]))
        super().__init__(
            WandBSender, options, directory=os.path.join(options["directory"], "wandb", "journals")
        )
        self.is_disabled = options.get("mode") == "disabled"
