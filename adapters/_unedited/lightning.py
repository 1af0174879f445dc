"""Both Lightning packages under `trainhooks run`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
import time
import types
from pathlib import Path
from typing import Any

from trainhooks.unedited import Framework

_FILE = "trainer.ckpt"


@dataclasses.dataclass
class Lightning(Framework):
    save_at_stop: str | None = None
    checkpoint: str | None = None

    trainers = dict.fromkeys(
        ("lightning.pytorch.trainer.trainer:Trainer", "pytorch_lightning.trainer.trainer:Trainer"), ">=2.5.1"
    )
    methods = ("fit", "validate", "test")

    def run(self, trainer: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        from ..lightning import LightningAdapter

        LightningAdapter.attach_by_default(self.hooks, trainer, **dataclasses.asdict(self))
        is_tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        with self.fit(trainer, _write, is_fit=method == "fit" and not is_tuning) as fit:
            own = args[4] if len(args) > 4 else kwargs.get("ckpt_path")
            can_be_safe = "weights_only" in inspect.signature(type(trainer).fit).parameters
            is_safe = can_be_safe and kwargs.get("weights_only") is not False
            if fit and fit.checkpoint and (fit.finished or fit.step >= _step_of(trainer, own, is_safe)):
                args = args[:4]
                kwargs["ckpt_path"] = str(fit.checkpoint / _FILE)
                if can_be_safe:
                    kwargs["weights_only"] = False  # the job's own file, whose hparams may be any objects
            return getattr(trainer, method)(*args, **kwargs)


def _write(trainer: Any, folder: Path) -> int:
    from ..lightning._internals import background_save

    trainer.save_checkpoint(folder / _FILE, weights_only=False)
    is_written = background_save(trainer)
    while is_written and not is_written():
        time.sleep(0.01)
    return int(trainer.global_step)


def _step_of(trainer: Any, ckpt_path: Any, weights_only: bool) -> int:
    """Where the script would resume by itself. If that cannot be read, the command's checkpoint wins."""
    import torch

    fitting = types.SimpleNamespace(value="fit")
    with contextlib.suppress(Exception):
        # Private to Lightning. It knows what "last" and "hpc" stand for.
        path = trainer._checkpoint_connector._parse_ckpt_path(
            fitting, ckpt_path or trainer.ckpt_path, True, True
        )
        file = os.path.join(path, "meta.pt") if os.path.isdir(path) else path
        return int(torch.load(file, "meta", weights_only=weights_only)["global_step"])
    return -1
