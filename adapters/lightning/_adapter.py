"""`LightningAdapter`, and the callback through which it hears a trainer."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from trainhooks import ConfigError, Hooks, Loop

from .._checks import check_hooks, check_same_hooks
from .._subclass import combine
from . import _internals as internals
from ._reading import reading_of

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_CHECKPOINT_KEY = "trainhooks"


class LightningAdapter:
    """Delivers the events of Lightning trainers to `hooks`, whose state rides in Lightning's checkpoints."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = check_hooks(hooks)

    def attach(self, trainer: Any, *, save_at_stop: str | os.PathLike[str] | None = None) -> None:
        """Report every later `fit`, `validate` and `test`.

        Args:
            trainer: The trainer.
            save_at_stop: Where to save a checkpoint when a plugin stops training. Any that Lightning saves
                after a stop counts the epoch as finished; this one resumes at the next batch.
        """
        trainer_modules = {cls.__module__ for cls in type(trainer).__mro__}
        package = next((name for name in _PACKAGES if f"{name}.trainer.trainer" in trainer_modules), None)
        if package is None:
            raise ConfigError(f"LightningAdapter takes a Lightning Trainer, not {type(trainer).__name__}")
        for callback in trainer.callbacks:
            if isinstance(callback, _Callback):
                check_same_hooks(callback.hooks, self.hooks)
                callback.save_at_stop = save_at_stop or callback.save_at_stop
                return
        callback_class = combine(_Callback, importlib.import_module(package).Callback)
        # First, so that plugins hear of a validation before any callback saves their state.
        trainer.callbacks.insert(0, callback_class(self.hooks, save_at_stop))

    def __getattr__(self, name: str) -> NoReturn:
        hint = ". It is not a callback: write LightningAdapter(hooks).attach(trainer)"
        is_callback_api = name.startswith("on_") or name in ("setup", "state_key", "state_dict")
        raise AttributeError(f"LightningAdapter has no attribute {name!r}{hint if is_callback_api else ''}")

    def detach(self, trainer: Any) -> None:
        """Undo `attach`, between runs."""
        trainer.callbacks[:] = [
            callback
            for callback in trainer.callbacks
            if not (isinstance(callback, _Callback) and callback.hooks is self.hooks)
        ]


class _Callback:
    """Joined with the `Callback` of the trainer's own package. Between runs it holds no trainer."""

    state_key = "trainhooks"

    def __init__(self, hooks: Hooks, save_at_stop: str | os.PathLike[str] | None) -> None:
        self.hooks = hooks
        self.save_at_stop = save_at_stop
        self._run: _Run | None = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "predict":
            self._run = _Run(self, trainer, getattr(stage, "value", stage))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._run:
            self._run.start()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self._run and self._run.kind != "fit":
            self._run.start()

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._run:
            self._run.report_evaluation(finished=False)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self._run:
            self._run.report_evaluation(finished=True)

    on_test_start, on_test_batch_end, on_test_end = (
        on_validation_start,
        on_validation_batch_end,
        on_validation_end,
    )

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        # A fit with nothing left to do is still a run. The Tuner leaves before this hook.
        self.on_train_start(trainer, module)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.finish(None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.finish(exception)

    def finish(self, error: BaseException | None) -> None:
        run, self._run = self._run, None
        if run:
            run.finish(error)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        # Before the start, it is the Tuner that saves, and it loads what it saved.
        if not self._run or self._run.loop:
            checkpoint[_CHECKPOINT_KEY] = self.hooks.state_dict()

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if _CHECKPOINT_KEY in checkpoint and self._run and not self._run.loop:
            self.hooks.load_state_dict(checkpoint[_CHECKPOINT_KEY])


class _Run:
    """One `fit`, `validate` or `test`, from Lightning's setup to its teardown."""

    def __init__(self, callback: _Callback, trainer: Any, kind: Any) -> None:
        self.callback = callback
        self.trainer = trainer
        self.kind = kind
        self.loop: Loop | None = None
        self.logged = internals.LoggedValues(trainer)
        self.progress = internals.batch_progress(trainer)
        self.processed_before_step: int | None = None
        self.loss: Any = None
        self.stopping = self.epoch_unreported = False
        self.save_at_stop = callback.save_at_stop
        self.undo = [internals.intercept(trainer, self)]

    def __getstate__(self) -> dict[str, Any]:
        # A data loader's spawned worker may be sent the whole trainer.
        return {"loop": None, "undo": []}

    def new_loop(self) -> Loop:
        trainer = self.trainer
        return self.callback.hooks.loop(
            self.kind,
            framework="lightning",
            native=trainer,
            rank=trainer.global_rank,
            world_size=trainer.world_size,
            catch_up=self.catch_up,
            reading=reading_of(trainer),
        )

    def start(self) -> None:
        if self.loop is None:
            self.loop = self.new_loop()
            self.progress = internals.batch_progress(self.trainer)
            self.loop.start(
                iteration=self.progress.processed if self.kind == "fit" else None,
                epoch=self.trainer.current_epoch,
                params=internals.hyperparameters(self.trainer),
            )
            self.obey(self.loop, between_epochs=True)

    def finish(self, error: BaseException | None) -> None:
        stopped = self.kind == "fit" and self.trainer.should_stop
        self.loss = None
        while self.undo:
            self.undo.pop()()
        if error is not None:
            (self.loop or self.new_loop()).end(error=error)
        elif self.loop:
            self.loop.end("stopped" if stopped else None)

    def listening(self) -> Loop | None:
        """The Tuner runs its trials with the callbacks taken out."""
        return self.loop if self.loop and self.callback in self.trainer.callbacks else None

    def obey(self, loop: Loop, *, between_epochs: bool = False) -> None:
        if self.kind != "fit" or not loop.should_stop():
            return
        if self.save_at_stop and not between_epochs and internals.is_accumulating(self.trainer):
            return  # a checkpoint holds no gradients, so wait for the optimizer's step
        if not self.stopping:
            self.stopping = self.trainer.should_stop = True
            self.undo.append(internals.lift_minimums(self.trainer))
        # From a checkpoint just after an epoch's last batch, Lightning would run one batch too many.
        if self.save_at_stop and (between_epochs or not self.trainer.is_last_batch):
            path, self.save_at_stop = self.save_at_stop, None
            self.trainer.save_checkpoint(path)

    def catch_up(self) -> None:
        if self.kind == "fit" and (loop := self.listening()):
            self.report_batch(loop)
            if self.trainer.training:
                loop.log_metrics(self.logged.of_training(on_step=False), "train", "summary")

    def report_batch(self, loop: Loop) -> bool:
        """Report the batch whose step has run, if that is still to do."""
        if self.processed_before_step is None or self.progress.processed == self.processed_before_step:
            return False
        loss, self.loss, self.processed_before_step = self.loss, None, None
        metrics = self.logged.of_training(on_step=True)
        if loss is not None:
            metrics["loss"] = loss
        if metrics:
            loop.log_metrics(metrics, "train", "batch")
        loop.end_iteration()
        return True

    def report_evaluation(self, *, finished: bool) -> None:
        if loop := self.listening():
            stage = "test" if self.kind == "test" else "val"
            if metrics := self.logged.of_evaluation(on_step=True):
                loop.log_metrics(metrics, stage, "summary")
            if finished:
                loop.log_metrics(self.logged.of_evaluation(on_step=False), stage, "summary")
                self.obey(loop)

    # `internals.Listener`

    def run_stage(self, original: Callable[[], Any]) -> Any:
        try:
            return original()
        except BaseException as error:
            if not internals.is_tuner_exit(error):
                self.callback.finish(error)
            raise

    def start_epoch(self, original: Callable[[], None]) -> None:
        if loop := self.listening():
            self.epoch_unreported = internals.closes_a_finished_epoch(self.trainer)
            if not self.epoch_unreported:
                loop.start_epoch(self.trainer.current_epoch + 1)
                self.obey(loop, between_epochs=True)
        original()

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if loop := self.listening():
            if self.epoch_unreported:  # it had a batch left after all
                self.epoch_unreported = False
                loop.start_epoch(self.trainer.current_epoch + 1)
            self.processed_before_step = self.progress.processed
            if loop.wants_batch_metrics:
                loss = output.get("loss") if isinstance(output, Mapping) else output
                self.loss = loss.detach() if loss is not None and hasattr(loss, "detach") else loss
        return output

    def end_batch(self, original: Callable[[], None]) -> None:
        original()
        if loop := self.listening():
            if not self.report_batch(loop):  # a checkpoint came first
                loop.log_metrics(self.logged.of_training(on_step=True), "train", "summary")
            self.obey(loop)

    def end_epoch(self, original: Callable[..., None], *args: Any) -> None:
        if loop := self.listening():
            self.logged.reduce_epoch()
            if not self.epoch_unreported:
                self.catch_up()
            loop.end_epoch()
            self.obey(loop, between_epochs=True)
        original(*args)

    def save_checkpoint(
        self, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        loop = None if internals.is_tuner_checkpoint(filepath) else self.listening()
        if loop:
            loop.should_stop(sync=True)  # raises a guard's error before a good checkpoint is replaced
        original(filepath, *args, **kwargs)
        if loop:
            loop.log_checkpoint(filepath)
            self.obey(loop)
