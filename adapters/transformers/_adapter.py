"""`TransformersAdapter`, and what it reports of a Trainer's runs."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from trainhooks import ConfigError, Hooks, Loop

from .._checks import check_hooks, check_same_hooks
from .._subclass import mix_in, mix_out
from ._reading import Window

_STATE_FILE = "trainhooks.pt"
_STAGES = {"eval": "val"}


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
            trainer._trainhooks = _Link(self.hooks)
            mix_in(trainer, _Reported)
        check_same_hooks(trainer._trainhooks.hooks, self.hooks)
        trainer._trainhooks.save_at_stop |= bool(save_at_stop)

    def detach(self, trainer: Trainer) -> None:
        """Undo `attach`, between runs."""
        if isinstance(trainer, _Reported) and trainer._trainhooks.hooks is self.hooks:
            mix_out(trainer, _Reported)
            del trainer._trainhooks


class _Evaluation(NamedTuple):
    """One call of `evaluate` or `predict`."""

    loop: Loop
    prefix: str
    over_several_sets: bool
    metrics: dict[str, Any]


class _Link:
    """An attached trainer's hooks, and what it is doing now."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self.save_at_stop = False
        self.window = Window()
        self.training: _Training | None = None
        self.evaluation: _Evaluation | None = None

    def loop(self, trainer: Any, kind: Any, catch_up: Callable[[], None] | None = None) -> Loop:
        place = {"rank": trainer.args.process_index, "world_size": trainer.args.world_size}
        return self.hooks.loop(
            kind,
            framework="transformers",
            native=trainer,
            catch_up=catch_up,
            reading=self.window.reading(),
            **place,
        )

    @contextlib.contextmanager
    def evaluating(self, trainer: Any, kind: str, prefix: str, several: bool) -> Iterator[dict[str, Any]]:
        """Yields a dict for the metrics. They join the run that is open, or else make a run of their own."""
        outer = self.evaluation
        with contextlib.ExitStack() as stack:
            if running := outer or self.training:
                loop = running.loop
            else:
                loop = self.loop(trainer, kind)
                loop.start(params=trainer.args.to_dict())
                stack.push(loop.__exit__)
            self.evaluation = evaluation = _Evaluation(loop, prefix, several, {})
            stack.callback(setattr, self, "evaluation", outer)
            yield evaluation.metrics
            # With several sets, the Trainer calls `evaluate` again for each, as `eval_<name>`.
            stage = prefix.removeprefix(f"{outer.prefix}_") if outer and outer.over_several_sets else prefix
            evaluation.metrics.pop("epoch", None)
            metrics = {name.removeprefix(f"{prefix}_"): value for name, value in evaluation.metrics.items()}
            loop.log_metrics(metrics, _STAGES.get(stage, stage), "summary")
        if self.training:
            self.training.obey()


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
        unsaved = not training.checkpoint.endswith(f"-{self.state.global_step}")
        if training.obey() and self._trainhooks.save_at_stop and unsaved:
            self._save_checkpoint(kwargs["model"], kwargs["trial"])
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def get_batch_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        fetched = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        self._trainhooks.window.untrained = len(fetched[0])
        return fetched

    def training_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        window = self._trainhooks.window
        window.untrained = max(window.untrained - 1, 0)
        training = self._trainhooks.training
        if training:
            training.in_batch, training.steps_before_batch = True, self.state.global_step
        loss = super().training_step(*args, **kwargs)  # type: ignore[misc]
        if training:
            training.unlogged_batches += 1
            training.unlogged_loss = training.unlogged_loss + loss.detach()
        return loss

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
            torch.save(self._trainhooks.hooks.state_dict(), os.path.join(output_dir, _STATE_FILE))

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


class _Training(TrainerCallback):  # type: ignore[misc]
    """One `train()`. It is the last callback, so it sees what the others have decided."""

    def __init__(self, link: _Link, trainer: Any) -> None:
        self.link = link
        self.trainer = trainer
        self.loop = link.loop(trainer, "fit", self.catch_up)
        self.started = self.restored = self.sized = self.in_batch = self.awaiting_log = False
        self.epoch_is_over = False
        self.unlogged_batches = self.steps_before_batch = 0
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
        self.epoch_is_over = False
        if not self.obey():
            # On data of unknown length, the Trainer's count starts over on a resume.
            self.loop.start_epoch(index + 1 if self.sized else None)
        return not self.obey()

    def end_iteration(self) -> None:
        self.awaiting_log = False
        if self.in_batch:
            self.in_batch = False
            self.loop.end_iteration()

    def catch_up(self) -> None:
        if self.trainer.state.global_step > self.steps_before_batch:
            self.end_iteration()

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self.end_iteration()
        if not self.link.save_at_stop:  # a checkpoint holds no gradients, so wait for the optimizer's step
            self.obey()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.awaiting_log = control.should_log and self.in_batch
        if not self.awaiting_log:
            self.end_iteration()
            self.obey()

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
        if "loss" in logs and not self.in_batch:  # the Trainer's own call, which all ranks make
            self.obey()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.epoch_is_over = True

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self.loop.log_checkpoint(self.checkpoint)
        self.obey()


def _prefix(args: tuple[Any, ...], kwargs: Mapping[str, Any], default: str) -> str:
    return str(args[2] if len(args) > 2 else kwargs.get("metric_key_prefix", default))
