"""The callback through which a trainer is heard."""

from __future__ import annotations

from typing import Any

from trainhooks import Hooks, Loop

from ._internals import check_private_parts
from ._run import Settings, TrainerRun

_CHECKPOINT_KEY = "trainhooks"


class Listening:
    """Joined with the `Callback` of the trainer's own package. Between runs it holds no trainer."""

    state_key = "trainhooks"

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._run: TrainerRun | None = None

    @property
    def hooks(self) -> Hooks:
        return self.settings.hooks

    @property
    def _loop(self) -> Loop | None:
        """The run in progress."""
        return self._run.listening() if self._run else None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        first = listener_of(trainer)
        if first is not None and first is not self:
            first.settings.join(self.settings)
            return
        check_private_parts(trainer)
        # First, so that plugins hear of a validation before any callback saves their state.
        trainer.callbacks = [self, *(other for other in trainer.callbacks if other is not self)]
        if stage != "predict":
            self._run = TrainerRun(self, self.settings, trainer, getattr(stage, "value", stage))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._run:
            self._run.start()

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self._run:
            self._run.start_batch(batch)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._run:
            self._run.gradients_ready(optimizer)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self._run:
            self._run.start_evaluation()

    def on_validation_batch_end(
        self, trainer: Any, module: Any, output: Any, batch: Any, *indexes: int
    ) -> None:
        if self._run:
            self._run.end_evaluation_batch(batch, output)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self._run:
            self._run.end_evaluation()

    on_test_start, on_test_batch_end, on_test_end = (
        on_validation_start,
        on_validation_batch_end,
        on_validation_end,
    )

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        # A fit with nothing left to do is still a run. The Tuner leaves before this hook.
        self.on_train_start(trainer, module)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._finish(None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._finish(exception)

    def _finish(self, error: BaseException | None) -> None:
        run, self._run = self._run, None
        if run:
            run.finish(error)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        # Before the start, it is the Tuner that saves, and it loads what it saved.
        if (not self._run or self._run.loop) and listener_of(trainer) is self:
            checkpoint[_CHECKPOINT_KEY] = self.hooks.state_dict()

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if _CHECKPOINT_KEY in checkpoint and self._run and not self._run.loop:
            self.hooks.load_state_dict(checkpoint[_CHECKPOINT_KEY])


def listener_of(trainer: Any) -> Listening | None:
    """Of several on one trainer, only this one reports."""
    return next((callback for callback in trainer.callbacks if isinstance(callback, Listening)), None)
