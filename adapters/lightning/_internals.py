"""What the Lightning adapter needs and no callback hook offers. Tests pin each of these."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from .._checks import require_parts


class Listener(Protocol):
    """Each method gets Lightning's own method first, and must call it."""

    def run_stage(self, original: Callable[[], Any]) -> Any:
        """The whole loop. A `ddp_spawn` worker calls no `on_exception`."""

    def start_epoch(self, original: Callable[[], None]) -> None:
        """A resumed epoch has no `on_train_epoch_start`."""

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Callbacks see the loss only after it was divided for accumulation."""

    def end_batch(self, original: Callable[[], None]) -> None:
        """After the module's `on_train_batch_end`, which runs later than any callback's."""

    def end_epoch(self, original: Callable[..., None], *args: Any) -> None:
        """After the module's `on_train_epoch_end`: before the checkpoint, and before the values are reset."""

    def save_checkpoint(
        self, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        """`on_save_checkpoint` comes before the file exists, and without its path."""


_PRIVATE_PARTS = (
    "_run_stage",
    "_logger_connector.update_train_step_metrics",
    "_logger_connector.update_train_epoch_metrics",
    "fit_loop._data_fetcher",
    "fit_loop._should_accumulate",
    "fit_loop.on_advance_start",
    "fit_loop.epoch_loop._results",
    "fit_loop.epoch_loop.batch_progress",
)


def check_private_parts(trainer: Any) -> None:
    require_parts(trainer, _PRIVATE_PARTS, "lightning", "pytorch_lightning")


def intercept(trainer: Any, listener: Listener) -> Callable[[], None]:
    """Route a few of one trainer's methods through `listener`. Returns the function that undoes it."""
    routes: list[tuple[Any, str, Callable[..., Any]]] = [
        (trainer, "_run_stage", listener.run_stage),
        (trainer.fit_loop, "on_advance_start", listener.start_epoch),
        (trainer.strategy, "training_step", listener.training_step),
        (trainer._logger_connector, "update_train_step_metrics", listener.end_batch),
        (trainer._logger_connector, "update_train_epoch_metrics", listener.end_epoch),
        (trainer, "save_checkpoint", listener.save_checkpoint),
        *((saver, "on_train_epoch_end", listener.end_epoch) for saver in trainer.checkpoint_callbacks),
    ]
    return _route(routes)


def before_each_fetch(trainer: Any, notify: Callable[[], None]) -> Callable[[], None]:
    def advance(original: Callable[..., None], *args: Any) -> None:
        notify()
        original(*args)

    return _route([(trainer.fit_loop.epoch_loop, "advance", advance)])


def before_each_clip(trainer: Any, notify: Callable[[Any], None]) -> Callable[[], None]:
    """Under manual optimization, `self.clip_gradients` comes before `on_before_optimizer_step`."""

    def clip(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        notify(optimizer)
        original(optimizer, *args, **kwargs)

    return _route([(trainer.precision_plugin, "clip_gradients", clip)])


def _route(routes: list[tuple[Any, str, Callable[..., Any]]]) -> Callable[[], None]:
    earlier = [(owner, name, vars(owner).get(name)) for owner, name, _ in routes]
    for owner, name, route in routes:
        setattr(owner, name, functools.partial(route, getattr(owner, name)))
    return functools.partial(_restore, earlier)


def _restore(earlier: list[tuple[Any, str, Any]]) -> None:
    for owner, name, value in earlier:
        if value is None:
            vars(owner).pop(name, None)
        else:
            setattr(owner, name, value)


def batch_progress(trainer: Any) -> Any:
    """Its `processed` counts batches over all epochs. `global_step` counts the steps of every optimizer."""
    return trainer.fit_loop.epoch_loop.batch_progress.total


def closes_a_finished_epoch(trainer: Any) -> bool:
    """Under `max_steps`, a resume from an epoch's end goes through that epoch's end once more."""
    epochs = trainer.fit_loop.epoch_progress.total
    was_closing = epochs.ready == epochs.started == epochs.processed == epochs.completed + 1
    return bool(trainer.fit_loop.restarting and was_closing and trainer.is_last_batch)


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def loggers_are_due(trainer: Any) -> bool:
    """Whether Lightning gives its loggers the values of the batch in progress."""
    if trainer.lightning_module.automatic_optimization and is_accumulating(trainer):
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


def lift_minimums(trainer: Any) -> Callable[[], None]:
    """`min_epochs` and `min_steps` would put a stop off. Returns the function that puts them back."""
    fit_loop = trainer.fit_loop
    earlier = fit_loop.min_epochs, fit_loop.epoch_loop.min_steps
    fit_loop.min_epochs, fit_loop.epoch_loop.min_steps = 0, None

    def restore() -> None:
        fit_loop.min_epochs, fit_loop.epoch_loop.min_steps = earlier

    return restore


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
        self._trainer, self._for_loggers = trainer, for_loggers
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
