"""`TransformersAdapter`."""

from __future__ import annotations

from typing import ClassVar

from transformers import Trainer

from .._adapter import Adapter
from ._evaluation import evaluate, predict
from ._streams import let_trl_take_streams, loader_or_stream
from ._training import Training

let_trl_take_streams()


class TransformersAdapter(Adapter):
    """Delivers the events of a `transformers.Trainer` to `hooks`, whose state rides in its checkpoints."""

    takes = ("transformers.Trainer",)
    private_parts = (
        *("_run_epoch", "_init_training_state", "_maybe_log_save_evaluate", "_finalize_training"),
        *("_save_checkpoint", "_load_best_model", "_load_rng_state", "_get_dataloader"),
    )
    entry_points: ClassVar = {
        "train": Training.report,
        "evaluate": evaluate,
        "predict": predict,
        "_get_dataloader": loader_or_stream,
    }

    def attach(self, trainer: Trainer, *, save_at_stop: bool = False) -> None:  # type: ignore[override]
        """Report every later `train`, `evaluate` and `predict`.

        Args:
            trainer: The trainer.
            save_at_stop: Save a checkpoint whenever a plugin stops training.
        """
        super().attach(trainer, save_at_stop=save_at_stop or None)
