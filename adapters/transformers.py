"""Translates the events of the Hugging Face Trainer."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from trainhooks import ConfigError, Hooks, Loop, require_extra

require_extra("transformers", "transformers", "accelerate", "torch")

import torch  # noqa: E402
from transformers import Trainer, TrainerCallback  # noqa: E402
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint  # noqa: E402

from ._checks import check_hooks, check_same_hooks  # noqa: E402
from ._subclass import mix_in, mix_out  # noqa: E402

__all__ = ["TransformersAdapter"]

_STATE_FILE = "trainhooks.pt"
_STAGES = {"eval": "val"}


class TransformersAdapter:
    """Delivers the events of a `transformers.Trainer` to `hooks`, whose state rides in its checkpoints."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = check_hooks(hooks)

    def attach(self, trainer: Trainer) -> None:
        """Report every later `train`, `evaluate` and `predict`."""
        if not isinstance(trainer, Trainer):
            raise ConfigError(
                f"TransformersAdapter takes a transformers Trainer, not {type(trainer).__name__}"
            )
        if isinstance(trainer, _Reported):
            check_same_hooks(trainer._trainhooks.hooks, self.hooks)
        else:
            trainer._trainhooks = _Link(self.hooks)
            mix_in(trainer, _Reported)

    def detach(self, trainer: Trainer) -> None:
        """Undo `attach`, between runs."""
        if isinstance(trainer, _Reported) and trainer._trainhooks.hooks is self.hooks:
            mix_out(trainer, _Reported)
            del trainer._trainhooks


class _Link:
    """An attached trainer's hooks, and what it is doing now."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self.training: _Training | None = None
        self.evaluation: Loop | None = None
        self.evaluations_begun = 0

    def loop(self, trainer: Any, kind: Any) -> Loop:
        rank, world_size = trainer.args.process_index, trainer.args.world_size
        return self.hooks.loop(
            kind, framework="transformers", native=trainer, rank=rank, world_size=world_size
        )

    @contextlib.contextmanager
    def evaluating(self, trainer: Any, prefix: str) -> Iterator[Loop]:
        """Part of the training run if there is one, or else a run of its own."""
        outer = self.evaluation
        self.evaluations_begun += 1
        with contextlib.ExitStack() as stack:
            loop = outer or (self.training.loop if self.training else None)
            if loop is None:
                loop = self.loop(trainer, "test" if prefix == "test" else "validate")
                loop.start(params=trainer.args.to_dict())
                stack.push(loop.__exit__)
            self.evaluation = loop
            stack.callback(setattr, self, "evaluation", outer)
            yield loop


class _Reported:
    """Mixed into an attached trainer, for what no callback hears: exceptions and an epoch's true end."""

    _trainhooks: _Link

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        link = self._trainhooks
        training = link.training = _Training(link, self)
        self.add_callback(training)
        try:
            training.restore(resume_from_checkpoint)
            output = super().train(resume_from_checkpoint, *args, **kwargs)  # type: ignore[misc]
        except BaseException as error:
            training.loop.end(error=error)
            raise
        finally:
            self.remove_callback(training)
            link.training = None
        cut_short = self.control.should_training_stop and self.state.global_step < self.state.max_steps
        training.loop.end("stopped" if cut_short else None)
        return output

    def _run_epoch(self: Any, *args: Any, **kwargs: Any) -> None:
        """Private to transformers. `on_epoch_end` comes before the epoch's evaluation and checkpoint."""
        training = self._trainhooks.training
        if training.start_epoch(kwargs["epoch"]):
            super()._run_epoch(*args, **kwargs)  # type: ignore[misc]
        training.loop.end_epoch()
        training.obey()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        training = self._trainhooks.training
        if training:
            training.in_batch = True
        loss = super().training_step(*args, **kwargs)  # type: ignore[misc]
        if training:
            training.unlogged_batches += 1
            training.unlogged_loss = training.unlogged_loss + loss.detach()
        return loss

    def save_model(self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)  # type: ignore[misc]
        training = self._trainhooks.training
        if training and os.path.basename(output_dir or "").startswith(f"{PREFIX_CHECKPOINT_DIR}-"):
            training.checkpoint = output_dir
            if self.args.should_save:
                torch.save(self._trainhooks.hooks.state_dict(), os.path.join(output_dir, _STATE_FILE))

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        link, prefix = self._trainhooks, _prefix(args, kwargs, "eval")
        # With several sets, the Trainer calls this again for each, as `eval_<name>`.
        stage = prefix.partition("_")[2] if link.evaluation else _STAGES.get(prefix, prefix)
        with link.evaluating(self, prefix) as loop:
            begun = link.evaluations_begun
            metrics = super().evaluate(*args, **kwargs)  # type: ignore[misc]
            if link.evaluations_begun == begun:
                loop.log_metrics(_without_prefix(metrics, prefix), stage or "val", "summary")
        if link.training:
            link.training.obey()
        return metrics

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        prefix = _prefix(args, kwargs, "test")
        with self._trainhooks.evaluating(self, "test") as loop:
            output = super().predict(*args, **kwargs)  # type: ignore[misc]
            loop.log_metrics(_without_prefix(output.metrics, prefix), _STAGES.get(prefix, prefix), "summary")
        return output


class _Training(TrainerCallback):  # type: ignore[misc]
    """One `train()`. It is the last callback, so it sees what the others have decided."""

    def __init__(self, link: _Link, trainer: Any) -> None:
        self.link = link
        self.trainer = trainer
        self.loop = link.loop(trainer, "fit")
        self.started = self.restored = self.sized = self.in_batch = self.awaiting_log = False
        self.unlogged_batches = 0
        self.unlogged_loss: Any = 0.0
        self.checkpoint = ""

    def restore(self, checkpoint: Any) -> None:
        output_dir = self.trainer.args.output_dir
        if checkpoint is True:
            checkpoint = get_last_checkpoint(output_dir) if os.path.isdir(output_dir) else None
        if checkpoint and os.path.isfile(path := os.path.join(checkpoint, _STATE_FILE)):
            self.link.hooks.load_state_dict(torch.load(path, weights_only=True))
            self.restored = True

    def obey(self) -> bool:
        if stop := self.loop.should_stop():
            self.trainer.control.should_training_stop = True
        return stop

    def on_train_begin(
        self, args: Any, state: Any, control: Any, train_dataloader: Any, **kwargs: Any
    ) -> None:
        if self.started:  # `auto_find_batch_size` tries again
            return
        self.started = True
        accumulation, epochs, steps = args.gradient_accumulation_steps, 0, state.global_step
        batches = 0
        with contextlib.suppress(TypeError):
            batches = len(train_dataloader)
        if batches:
            self.sized = True
            epochs, steps = divmod(steps, math.ceil(batches / accumulation))
        iteration = None if self.restored else epochs * batches + steps * accumulation
        self.loop.start(iteration=iteration, epoch=epochs, params=args.to_dict())

    def start_epoch(self, index: int) -> bool:
        """Whether the epoch should run: the Trainer looks at its stop flag only after a batch."""
        if not self.obey():
            # On data of unknown length, the Trainer's count starts over on a resume.
            self.loop.start_epoch(index + 1 if self.sized else None)
        return not self.obey()

    def end_iteration(self) -> None:
        self.in_batch = self.awaiting_log = False
        self.loop.end_iteration()
        self.obey()

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self.end_iteration()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.awaiting_log = control.should_log
        if not self.awaiting_log:
            self.end_iteration()

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **kwargs: Any) -> None:
        if self.link.evaluation or "total_flos" in logs or not self.started:
            return  # `evaluate` reports the one, and `train()` returns the closing totals
        metrics = {name: value for name, value in logs.items() if name != "epoch"}
        of_one_batch = self.in_batch
        if "loss" in logs and (self.awaiting_log or not self.in_batch):
            # By default the Trainer logs an earlier mean, or 0, in place of a loss that is not finite.
            if not math.isfinite(true_sum := float(self.unlogged_loss)):
                metrics["loss"] = true_sum
            of_one_batch &= self.unlogged_batches == 1
            self.unlogged_batches, self.unlogged_loss = 0, 0.0
        if of_one_batch:
            self.loop.log_metrics(metrics, "train", "batch")
        if self.awaiting_log:
            self.end_iteration()
        if not of_one_batch:
            self.loop.log_metrics(metrics, "train", "summary")
            self.obey()

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self.loop.log_checkpoint(self.checkpoint)
        self.obey()


def _prefix(args: tuple[Any, ...], kwargs: Mapping[str, Any], default: str) -> str:
    return str(args[2] if len(args) > 2 else kwargs.get("metric_key_prefix", default))


def _without_prefix(metrics: Mapping[str, Any] | None, prefix: str) -> dict[str, Any]:
    return {
        name.removeprefix(f"{prefix}_"): value for name, value in (metrics or {}).items() if name != "epoch"
    }
