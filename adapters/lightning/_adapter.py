"""`LightningAdapter`."""

from __future__ import annotations

import importlib
import os
from typing import Any, NoReturn

from trainhooks import ConfigError, Hooks

from .._checks import check_hooks, check_same_hooks
from .._subclass import combine
from ._callback import Listening
from ._run import Settings, running

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class LightningAdapter:
    """Delivers the events of Lightning trainers to `hooks`, whose state rides in Lightning's checkpoints."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = check_hooks(hooks)

    def attach(
        self,
        trainer: Any,
        *,
        save_at_stop: str | os.PathLike[str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> None:
        """Report every later `fit`, `validate` and `test`.

        Args:
            trainer: The trainer.
            save_at_stop: Where to save a checkpoint when a plugin stops training. Any that Lightning saves
                after a stop counts the epoch as finished; this one resumes at the next batch.
            checkpoint: Where to save when a plugin requests it. By default `last-requested.ckpt`, beside the
                other checkpoints.
        """
        trainer_modules = {cls.__module__ for cls in type(trainer).__mro__}
        package = next((name for name in _PACKAGES if f"{name}.trainer.trainer" in trainer_modules), None)
        if package is None:
            raise ConfigError(f"LightningAdapter takes a Lightning Trainer, not {type(trainer).__name__}")
        for callback in trainer.callbacks:
            if isinstance(callback, Listening):
                check_same_hooks(callback.hooks, self.hooks)
                callback.settings.save_at_stop = save_at_stop or callback.settings.save_at_stop
                callback.settings.checkpoint = checkpoint or callback.settings.checkpoint
                return
        callback_class = combine(Listening, importlib.import_module(package).Callback)
        # First, so that plugins hear of a validation before any callback saves their state.
        trainer.callbacks.insert(0, callback_class(Settings(self.hooks, save_at_stop, checkpoint)))

    def gradients_ready(self, optimizer: Any = None) -> None:
        """Under manual optimization, call this before you clip by other means than `self.clip_gradients`."""
        for run in list(running):
            if run.settings.hooks is self.hooks and (loop := run.listening()):
                loop.gradients_ready(optimizer)

    def __getattr__(self, name: str) -> NoReturn:
        hint = ". It is not a callback: write LightningAdapter(hooks).attach(trainer)"
        is_callback_api = name.startswith("on_") or name in ("setup", "state_key", "state_dict")
        raise AttributeError(f"LightningAdapter has no attribute {name!r}{hint if is_callback_api else ''}")

    def detach(self, trainer: Any) -> None:
        """Undo `attach`, between runs."""
        trainer.callbacks[:] = [
            callback
            for callback in trainer.callbacks
            if not (isinstance(callback, Listening) and callback.hooks is self.hooks)
        ]
