"""`TransformersAdapter`, and the methods that it adds to a Trainer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from trainhooks import ConfigError, Hooks

from .._checks import check_hooks, check_same_hooks, require_parts
from .._subclass import mix_in, mix_out
from ._link import Link
from ._reading import ReadsStreams, let_trl_take_streams
from ._training import STATE_FILE, Training, load_state

let_trl_take_streams()


class TransformersAdapter:
    """Delivers the events of a `transformers.Trainer` to `hooks`, whose state rides in its checkpoints."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = check_hooks(hooks)

    def attach(self, trainer: Trainer, *, save_at_stop: bool = False) -> None:
        """Report every later `train`, `evaluate` and `predict`.

        Args:
            trainer: The trainer.
            save_at_stop: Save a checkpoint when a plugin stops training.
        """
        if not isinstance(trainer, Trainer):
            raise ConfigError(
                f"TransformersAdapter takes a transformers Trainer, not {type(trainer).__name__}"
            )
        if not isinstance(trainer, _Reported):
            require_parts(trainer, ("_run_epoch", "_save_checkpoint", "_load_best_model"), "transformers")
            trainer._trainhooks = Link(self.hooks)
            mix_in(trainer, _Reported)
        check_same_hooks(trainer._trainhooks.hooks, self.hooks)
        trainer._trainhooks.save_at_stop |= bool(save_at_stop)

    def detach(self, trainer: Trainer) -> None:
        """Undo `attach`, between runs."""
        if isinstance(trainer, _Reported) and trainer._trainhooks.hooks is self.hooks:
            mix_out(trainer, _Reported)
            del trainer._trainhooks


class _Reported(ReadsStreams):
    """Mixed into an attached trainer, for what no callback hears: exceptions and an epoch's true end."""

    _trainhooks: Link

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        link = self._trainhooks
        training = link.training = Training(link, self)
        self.add_callback(training)
        try:
            training.restore(resume_from_checkpoint)
            output = super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]
        except BaseException as error:
            training.loop.end(error=error)
            raise
        finally:
            self.remove_callback(training)
            training.undo.close()
            link.training = None
        cut_short = self.control.should_training_stop and self.state.global_step < self.state.max_steps
        training.loop.end("stopped" if cut_short else None)
        return output

    def _run_epoch(self: Any, *args: Any, **kwargs: Any) -> None:
        """Private to transformers. `on_epoch_end` comes before the epoch's evaluation and checkpoint."""
        training = self._trainhooks.training
        if training.start_epoch(kwargs["epoch"]):
            super()._run_epoch(*args, **kwargs)
        training.end_epoch()
        unsaved = not training.checkpoint.endswith(f"-{self.state.global_step}")
        if training.obey() and self._trainhooks.save_at_stop and unsaved:
            self._save_checkpoint(kwargs["model"], kwargs["trial"])
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def get_batch_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        began = perf_counter()
        fetched = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        self._trainhooks.window.untrained = len(fetched[0])
        if training := self._trainhooks.training:
            training.loop.report_wait(perf_counter() - began)
        return fetched

    def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        window = self._trainhooks.window
        window.untrained = max(window.untrained - 1, 0)
        training = self._trainhooks.training
        if training:
            training.in_batch, training.steps_before_batch = True, self.state.global_step
        loss = super().training_step(*args, **kwargs)  # type: ignore[misc]
        if training:
            training.stepped(_inputs(args, kwargs), loss)
        return loss

    def prediction_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().prediction_step(*args, **kwargs)  # type: ignore[misc]
        if (evaluation := self._trainhooks.evaluation) and evaluation.batches:
            evaluation.batches.report_batch(_inputs(args, kwargs), output)
        return output

    def _load_best_model(self: Any) -> None:
        """Private to transformers. An average of the weights must go back with them."""
        super()._load_best_model()  # type: ignore[misc]
        if (state := load_state(self.state.best_model_checkpoint)) is not None:
            self._trainhooks.hooks.load_state_dict(state, model_only=True)

    def save_model(self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        training = self._trainhooks.training
        is_checkpoint = training and os.path.basename(output_dir or "").startswith(
            f"{PREFIX_CHECKPOINT_DIR}-"
        )
        if is_checkpoint:
            training.checkpoint = os.fspath(output_dir)
            if training.epoch_is_over:  # what plugins do in `on_epoch_end` belongs in the epoch's checkpoint
                training.loop.end_epoch()
            # Raises a guard's error before a good checkpoint is rotated out. A user's own call of
            # `save_model` may come on one rank only.
            training.loop.should_stop(sync=bool(kwargs.get("_internal_call")))
        super().save_model(output_dir, *args, **kwargs)  # type: ignore[misc]
        if is_checkpoint and self.args.should_save:
            os.makedirs(output_dir, exist_ok=True)  # sharded weights are written later
            torch.save(self._trainhooks.hooks.state_dict(), os.path.join(output_dir, STATE_FILE))

    def evaluate(self: Any, *args: Any, **kwargs: Any) -> Any:
        data, prefix = args[0] if args else kwargs.get("eval_dataset"), _prefix(args, kwargs, "eval")
        several = isinstance(self.eval_dataset if data is None else data, dict)
        kind = "test" if prefix == "test" else "validate"
        with self._trainhooks.evaluating(self, kind, prefix, several) as metrics:
            returned = super().evaluate(*args, **kwargs)  # type: ignore[misc]
            metrics.update({} if several else returned or {})
        return returned

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._trainhooks.evaluating(self, "test", _prefix(args, kwargs, "test"), False) as metrics:
            output = super().predict(*args, **kwargs)  # type: ignore[misc]
            metrics.update(output.metrics or {})
        return output

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if evaluation := self._trainhooks.evaluation:
            evaluation.metrics.update(logs)
        super().log(logs, *args, **kwargs)  # type: ignore[misc]


def _inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("inputs")


def _prefix(args: tuple[Any, ...], kwargs: Mapping[str, Any], default: str) -> str:
    return str(args[2] if len(args) > 2 else kwargs.get("metric_key_prefix", default))
