"""`LightningAdapter`."""

from __future__ import annotations

import importlib
import os
from typing import Any, NoReturn

from trainhooks import ConfigError, Hooks

from .._checks import check_hooks
from .._subclass import combine
from ._callback import Listening, listener_of
from ._internals import check_private_parts
from ._run import Settings, running

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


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
        attach(trainer, Settings(self.hooks, save_at_stop, checkpoint))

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


def attach(trainer: Any, settings: Settings) -> Listening:
    trainer_modules = {cls.__module__ for cls in type(trainer).__mro__}
    package = next((name for name in PACKAGES if f"{name}.trainer.trainer" in trainer_modules), None)
    if package is None:
        raise ConfigError(f"LightningAdapter takes a Lightning Trainer, not {type(trainer).__name__}")
    check_private_parts(trainer)
    if listener := listener_of(trainer):
        listener.settings.join(settings)
        return listener
    callback: Listening = combine(Listening, importlib.import_module(package).Callback)(settings)
    trainer.callbacks.insert(0, callback)
    return callback
