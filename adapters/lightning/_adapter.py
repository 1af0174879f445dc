"""`LightningAdapter`, and the callback through which a trainer is heard."""

from __future__ import annotations

import importlib
import os
from typing import Any, NoReturn

from trainhooks import Hooks

from .._adapter import Adapter
from .._patches import subclass
from ._internals import PRIVATE_PARTS
from ._run import TrainerRun, run_of
from ._training import Training

PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_CHECKPOINT_KEY = "trainhooks"


class LightningAdapter(Adapter):
    """Delivers the events of Lightning trainers to `hooks`, whose state rides in Lightning's checkpoints."""

    takes = ("lightning.Trainer", "pytorch_lightning.Trainer")
    private_parts = PRIVATE_PARTS

    def attach(  # type: ignore[override]
        self,
        trainer: Any,
        *,
        save_at_stop: str | os.PathLike[str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        """Report every later `fit`, `validate` and `test`.

        Args:
            trainer: The trainer.
            save_at_stop: Where to save a checkpoint whenever a plugin stops training.
            checkpoint: Where to save when a plugin requests it. By default `last-requested.ckpt`, beside the
                other checkpoints.
        """
        super().attach(trainer, save_at_stop=save_at_stop, checkpoint=checkpoint)
        if listener_of(trainer) is None:
            callback = importlib.import_module(PACKAGES[self.check(trainer)]).Callback
            trainer.callbacks.insert(0, subclass(Listening, callback)(self.hooks))

    def detach(self, trainer: Any) -> None:
        """Undo `attach`, between runs."""
        super().detach(trainer)
        trainer.callbacks[:] = [
            one for one in trainer.callbacks if not (isinstance(one, Listening) and one.hooks is self.hooks)
        ]

    def __getattr__(self, name: str) -> NoReturn:
        hint = ". It is not a callback: write LightningAdapter(hooks).attach(trainer)"
        is_callback_api = name.startswith("on_") or name in ("setup", "state_key", "state_dict")
        raise AttributeError(f"LightningAdapter has no attribute {name!r}{hint if is_callback_api else ''}")


def _passed_on(method: str) -> Any:
    """A callback's hook that calls this method of the trainer's run, if there is one."""

    def hook(self: Listening, trainer: Any, module: Any, *args: Any) -> None:
        if run := self._run_of(trainer):
            getattr(run, method)(*args)

    return hook


class Listening:
    """Joined with the `Callback` of the trainer's own package. Of several, only the first reports."""

    state_key = "trainhooks"

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks

    def _run_of(self, trainer: Any) -> Any:
        return run_of(trainer) if listener_of(trainer) is self else None

    def join(self, trainer: Any) -> None:
        """Attach, if the callback was put among the trainer's by hand."""

    def setup(self, trainer: Any, module: Any, stage: Any) -> None:
        if listener_of(trainer) is self:
            for other in trainer.callbacks:
                if isinstance(other, Listening):
                    other.join(trainer)
            self.hooks = trainer._trainhooks.hooks  # a script's own take the place of `trainhooks run`'s
            # First, so that plugins hear of a validation before any callback saves their state.
            trainer.callbacks = [self, *(other for other in trainer.callbacks if other is not self)]
            kind = getattr(stage, "value", stage)
            if kind != "predict":
                (Training if kind == "fit" else TrainerRun)(trainer._trainhooks, trainer, kind, self)

    on_train_start = _passed_on("start")
    # A fit with nothing left to do is still a run. The Tuner leaves before this hook.
    on_fit_end = _passed_on("start")
    on_train_batch_start = _passed_on("start_batch")
    on_before_optimizer_step = _passed_on("gradients_ready")
    on_validation_start = _passed_on("start_evaluation")
    on_validation_batch_end = _passed_on("end_evaluation_batch")
    on_validation_end = _passed_on("end_evaluation")
    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end
    on_test_end = on_validation_end
    on_exception = _passed_on("finish")

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        if run := self._run_of(trainer):
            run.finish(None)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        run = run_of(trainer)
        # Before the start, it is the Tuner that saves, and it loads what it saved.
        if listener_of(trainer) is self and (run is None or run.is_started):
            checkpoint[_CHECKPOINT_KEY] = self.hooks.state_dict()

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        run = self._run_of(trainer)
        if _CHECKPOINT_KEY in checkpoint and run and not run.is_started:
            self.hooks.load_state_dict(checkpoint[_CHECKPOINT_KEY])
            run.is_loaded = True


def listener_of(trainer: Any) -> Listening | None:
    return next((callback for callback in trainer.callbacks if isinstance(callback, Listening)), None)
