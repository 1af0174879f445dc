"""`WandB`, as the training process sees it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from trainhooks import Charts, ConfigError, Relay, Run, hookimpl, require_extra

from ._sender import Sender

_MODES = ("online", "offline", "disabled")
_MAX_TAG_CHARS = 64


class WandB(Relay):
    """Logs to one Weights & Biases run for each job. The SDK runs in a helper process.

    Args:
        project: By default `WANDB_PROJECT`.
        entity: The user or team. By default `WANDB_ENTITY`.
        name: The run's name. By default `WANDB_NAME`, or else that of the `Hooks`.
        tags: The run's tags. By default `WANDB_TAGS`.
        mode: By default `WANDB_MODE`, or else online if there is an API key, and offline if not.
        directory: Holds the folder `wandb`, with runs and journals. By default `WANDB_DIR`, or else `.`.
        job: The run's id. By default `WANDB_RUN_ID`, or else a random one, which a checkpoint carries.
        stage_prefix: Whether a name is `stage/name`, or stays as it was logged.
        axis: Whether charts count batches (`iteration`) or updates (`step`).
        rewind: After a resume from behind the last logged point, `keep` the run or `fork` a new one.
        deadline: How many seconds the end of a run waits for delivery.
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        entity: str | None = None,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
        directory: str | os.PathLike[str] | None = None,
        job: str | None = None,
        stage_prefix: bool = True,
        axis: Literal["iteration", "step"] = "iteration",
        rewind: Literal["keep", "fork"] = "keep",
        deadline: float = 30.0,
    ) -> None:
        require_extra("wandb", "wandb")
        # What the environment says is fixed now, since the resume command may run in another.
        given = {"project": project, "entity": entity, "name": name, "mode": mode}
        texts = {key: value or os.environ.get(f"WANDB_{key.upper()}") for key, value in given.items()}
        self._settings: dict[str, Any] = {key: str(text) for key, text in texts.items() if text}
        if not re.fullmatch(r"[^/\\#?%:]{0,128}", self._settings.get("project", "")):
            raise ConfigError("W&B's 'project' must be up to 128 characters, and none of / \\ # ? % :")
        if self._settings.get("mode", "online") not in _MODES:
            raise ConfigError(f"W&B's 'mode' (or WANDB_MODE) must be one of {', '.join(_MODES)}")
        if tags := _checked_tags(tags):
            self._settings["tags"] = tags
        if not isinstance(directory, str | os.PathLike | None):
            raise ConfigError(f"W&B's 'directory' must be a path, not {type(directory).__name__}")
        root = os.path.abspath(os.path.expanduser(directory or os.environ.get("WANDB_DIR") or "."))
        self._settings["directory"] = root
        self._charts = Charts(stage_prefix=stage_prefix, axis=axis, rewind=rewind)
        self._hooks_name: str | None = None
        super().__init__(
            Sender,
            directory=os.path.join(root, "wandb", "journals"),
            deadline=deadline,
            job=job or os.environ.get("WANDB_RUN_ID") or None,
        )

    def options_for_helper(self) -> dict[str, Any]:
        return {
            "job": self.job,
            **({"name": self._hooks_name} if self._hooks_name else {}),
            **self._settings,
            **self._charts.options,
        }

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._hooks_name = run.name
        if self._settings.get("mode") != "disabled":
            super().on_run_start(run)


def _checked_tags(tags: Sequence[str] | None) -> list[str]:
    if tags is None:
        tags = [tag for tag in os.environ.get("WANDB_TAGS", "").split(",") if tag]
    is_list = isinstance(tags, Collection) and not isinstance(tags, str | bytes | Mapping)
    if not is_list or not all(0 < len(str(tag)) <= _MAX_TAG_CHARS for tag in tags):
        raise ConfigError("W&B's 'tags' must be a list of text, each of 1 to 64 characters")
    return [str(tag) for tag in tags]
