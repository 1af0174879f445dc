"""The transformers Trainer, and trainers that derive from it, under `trainhooks run`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from trainhooks.unedited import Framework

from .._patches import Patches


@dataclasses.dataclass
class Transformers(Framework):
    save_at_stop: bool = False

    trainers = {"transformers.trainer:Trainer": ">=5.6,!=5.27.0"}  # noqa: RUF012
    methods = ("train", "evaluate", "predict")

    def run(self, trainer: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        from ..transformers import TransformersAdapter

        TransformersAdapter.attach_by_default(self.hooks, trainer, **dataclasses.asdict(self))
        with self.fit(trainer, _write, is_fit=method == "train") as fit:
            own = args[0] if args else kwargs.get("resume_from_checkpoint")
            if fit and fit.checkpoint and (fit.finished or fit.step >= _step_of(trainer, own)):
                ours = fit.checkpoint / f"checkpoint-{fit.step}"
                _restore_callbacks(trainer, ours)
                if args:
                    args = (str(ours), *args[1:])
                else:
                    kwargs["resume_from_checkpoint"] = str(ours)
            return getattr(trainer, method)(*args, **kwargs)


def _write(trainer: Any, folder: Path) -> int:
    """The Trainer's own checkpoint, but whole, and in our folder."""
    import torch

    from ..transformers._resume import STATE_FILE

    step = int(trainer.state.global_step)
    with Patches() as patches:
        patches.set(trainer, "_get_output_dir", lambda trial: str(folder))
        patches.set(trainer.args, "save_only_model", False)
        patches.set(trainer.args, "push_to_hub", False)
        patches.set(trainer.args, "save_strategy", "no")  # else it might take this one for the best model
        trainer._save_checkpoint(trainer.model_wrapped, None)
    state_file = folder / f"checkpoint-{step}" / STATE_FILE
    if trainer.args.should_save and not state_file.exists():  # after the run, the adapter does not save it
        torch.save(trainer._trainhooks.hooks.state_dict(), state_file)
    trainer.accelerator.wait_for_everyone()
    return step


def _state_in(checkpoint: Any) -> Any:
    return json.loads(Path(checkpoint, "trainer_state.json").read_text("utf-8"))


def _step_of(trainer: Any, checkpoint: Any) -> int:
    """Where the script would resume by itself. If that cannot be read, the command's checkpoint wins."""
    from transformers.trainer_utils import get_last_checkpoint

    with contextlib.suppress(OSError, TypeError, ValueError):
        checkpoint = get_last_checkpoint(trainer.args.output_dir) if checkpoint is True else checkpoint
        return int(_state_in(checkpoint)["global_step"])
    return -1


def _restore_callbacks(trainer: Any, checkpoint: Path) -> None:
    """By default the Trainer saves, but does not load, how long its early stopping has waited."""
    saved = _state_in(checkpoint)["stateful_callbacks"]
    for callback in trainer.callback_handler.callbacks:
        state = saved.get(type(callback).__name__)
        if isinstance(state, dict):
            vars(callback).update(state["attributes"])
