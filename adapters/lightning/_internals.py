"""What the Lightning adapter needs and no callback hook offers. Tests pin each of these."""

from __future__ import annotations

import os
import signal
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._patches import Patches

PRIVATE_PARTS = (
    "_run_stage",
    "_logger_connector.update_train_step_metrics",
    "_logger_connector._callback_metrics",
    "fit_loop._data_fetcher",
    "fit_loop._load_combined_loader_states",
    "fit_loop._restart_stage",
    "fit_loop._should_accumulate",
    "fit_loop.on_advance_start",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop._skip_next_val",
    "fit_loop.epoch_loop.batch_progress",
)


def prefetched(trainer: Any) -> int:
    """Data without a length is fetched one batch ahead, unless the step takes the iterator."""
    return len(getattr(trainer.fit_loop._data_fetcher, "batches", ()))


def validates_only_to_stop(trainer: Any) -> bool:
    """After a batch: whether Lightning's own stop brings a validation that an unbroken run would not have."""
    if not trainer.should_stop:
        return False
    with Patches() as patches:
        patches.set(trainer, "should_stop", False)
        return not trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)


def step_plateau_schedulers_now(trainer: Any) -> None:
    """Lightning steps them after the epoch's checkpoint, so a resume from that would lose the step."""
    fit_loop = trainer.fit_loop
    if fit_loop.epoch_loop._num_ready_batches_reached() and not fit_loop.restarting:
        fit_loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        fit_loop._restarting = True  # until the epoch is left, which makes Lightning leave its own step out


def keeps_latest(saver: Any) -> bool:
    """Whether a checkpoint callback saves the newest weights, whatever they score."""
    if not hasattr(saver, "_save_last_checkpoint") or saver.save_weights_only:
        return False
    return saver.save_last is True or (saver.monitor is None and saver.save_top_k != 0)


def save_latest(saver: Any, trainer: Any) -> None:
    """What a `ModelCheckpoint` would save at an epoch's end, less what needs a fresh score."""
    if hasattr(saver, "_save_last_checkpoint") and not saver._should_skip_saving_checkpoint(trainer):
        candidates = saver._monitor_candidates(trainer)
        if saver.monitor is None:
            saver._save_topk_checkpoint(trainer, candidates)
        saver._save_last_checkpoint(trainer, candidates)


def requeue_signal(trainer: Any) -> signal.Signals | None:
    """The signal at which Lightning saves and has Slurm requeue the job, if it does."""
    number = getattr(trainer._accelerator_connector.cluster_environment, "requeue_signal", None)
    is_lightnings = number is not None and type(signal.getsignal(number)).__name__ == "_HandlersCompose"
    return signal.Signals(number) if number and is_lightnings else None


def loggers_are_due(trainer: Any) -> bool:
    """Whether Lightning gives its loggers the values of the batch in progress."""
    if trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate():
        return False
    return bool(trainer._logger_connector.should_update_logs or trainer.fast_dev_run)


def trainer_in_setup() -> Any:
    """Inside a logger's `experiment`: the trainer, if it is Lightning that asks, at a run's very start.

    A logger is never handed its trainer, and `log_graph` comes too late to load a checkpoint's state.
    """
    return _caller("trainer.call", "_call_setup_hook").get("trainer")


def is_forwarding_logged_values() -> bool:
    """Inside a logger's `log_metrics`: whether these come from `self.log`, and so are reported already."""
    return bool(_caller("logger_connector.logger_connector", "log_metrics"))


def _caller(module: str, function: str) -> dict[str, Any]:
    frame: FrameType | None = sys._getframe()
    for _ in range(8):  # room for a subclass and its decorators
        if frame and frame.f_code.co_name == function and frame.f_globals["__name__"].endswith(module):
            return dict(frame.f_locals)
        frame = frame and frame.f_back
    return {}


def background_save(trainer: Any) -> Callable[[], bool] | None:
    """After a save: what tells that it is done, if `AsyncCheckpointIO` still writes it on its one thread."""
    executor = getattr(trainer.strategy.checkpoint_io, "_executor", None)
    return executor and executor.submit(lambda: None).done


def hyperparameters(trainer: Any) -> dict[str, Any]:
    """Those of the data module and the module, unless saved with `logger=False`."""
    owners = [trainer.datamodule, trainer.lightning_module]
    logged = [owner.hparams for owner in owners if getattr(owner, "_log_hyperparams", False)]
    return {name: value for hparams in logged for name, value in hparams.items()}


def is_tuner_exit(error: BaseException) -> bool:
    return type(error).__name__ == "_TunerExitException"


def is_tuner_checkpoint(path: Any) -> bool:
    return os.path.basename(str(path)).startswith((".lr_find_", ".scale_batch_size_"))


class LoggedValues:
    """What `self.log` was given, each value once.

    `callback_metrics` will not do: it repeats old values, and reading it can start a collective.
    """

    def __init__(self, trainer: Any, *, for_loggers: bool) -> None:
        self._trainer = trainer
        self._for_loggers = for_loggers
        self._taken: dict[tuple[str, bool], weakref.ref[Any]] = {}

    def reduce_epoch(self) -> None:
        """Have Lightning compute the epoch's values now, as it is about to. All ranks must."""
        self._trainer.callback_metrics  # noqa: B018

    def of_training(self, *, on_step: bool) -> dict[str, Any]:
        return self._take(self._trainer.fit_loop.epoch_loop._results, on_step)

    def of_evaluation(self, *, on_step: bool) -> dict[str, Any]:
        return self._take(self._trainer._results, on_step)

    def _take(self, results: Any, on_step: bool) -> dict[str, Any]:
        fresh = {}
        for key, result in results.items():
            meta = result.meta
            if result.has_reset or not (meta.on_step if on_step else meta.on_epoch):
                continue
            if self._for_loggers and not meta.logger:
                continue
            value = result._forward_cache if on_step else result._computed
            taken = self._taken.get((key, on_step))
            if hasattr(value, "numel") and (taken is None or taken() is not value):
                self._taken[key, on_step] = weakref.ref(value)
                fresh[results._forked_name(result, on_step)[1]] = value
        return fresh
