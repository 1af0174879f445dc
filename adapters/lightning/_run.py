"""Reports one `validate` or `test`, and what a `fit` has in common with them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from trainhooks import Evaluation, Loop

from .._adapter import Link, running
from .._reporter import Reporter
from . import _internals as internals


@dataclasses.dataclass
class Mailbox:
    """What a logger was given while there was no run to hear it."""

    sets_pace: bool
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    calls: list[tuple[str, tuple[Any, ...]]] = dataclasses.field(default_factory=list)

    def empty_into(self, loop: Loop) -> None:
        while self.calls:
            method, arguments = self.calls.pop(0)
            getattr(loop, method)(*arguments)


def run_of(trainer: Any) -> Any:
    return next((one for one in running if one.trainer is trainer), None)


class TrainerRun(Reporter):
    """It lasts from Lightning's setup to its teardown."""

    framework = "lightning"

    def __init__(self, link: Link, trainer: Any, kind: Any, callback: object, **options: Any) -> None:
        super().__init__(
            link, trainer, kind, rank=trainer.global_rank, world_size=trainer.world_size, **options
        )
        self.callback = callback
        self.is_started = False
        self.is_loaded = False  # whether the hooks' state came from this run's checkpoint
        self.stage = "test" if kind == "test" else "val"
        self.mailbox = Mailbox(sets_pace=False)
        self.logged = internals.LoggedValues(trainer, for_loggers=False)
        self.evaluation: Evaluation | None = None
        self.evaluating = contextlib.ExitStack()
        self.patches.wrap(trainer, "_run_stage", self.run_stage)
        self.patches.wrap(trainer, "save_checkpoint", self.save_checkpoint)

    @property
    def is_listening(self) -> bool:
        """The Tuner runs its trials with the callbacks taken out."""
        return self.is_started and self.callback in self.trainer.callbacks

    def start(self, **counts: Any) -> None:
        if self.is_started:
            return
        trainer = self.trainer
        self.is_started = True
        if "mailbox" in self.link.settings:
            self.mailbox = self.link.settings["mailbox"]
            self.logged = internals.LoggedValues(trainer, for_loggers=True)
        self.describe()
        params = internals.hyperparameters(trainer) | self.mailbox.params
        self.loop.start(epoch=trainer.current_epoch, params=params, **counts)
        self.mailbox.params.clear()
        self.mailbox.empty_into(self.loop)

    def describe(self) -> None:
        trainer = self.trainer
        if self.loop.run.model is None or list(self.loop.run.optimizers) != list(trainer.optimizers):
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self.name_parts(trainer.lightning_module, trainer.optimizers, scaler)

    def run_stage(self, original: Callable[[], Any]) -> Any:
        """The whole loop. A `ddp_spawn` worker calls no `on_exception`."""
        try:
            return original()
        except BaseException as error:
            if not internals.is_tuner_exit(error):
                self.finish(error)
            raise

    def start_evaluation(self) -> None:
        if self.loop.run.kind != "fit":
            self.start()
        if self.is_listening:
            self.evaluation = self.evaluating.enter_context(self.loop.evaluation(self.stage))

    def end_evaluation_batch(self, output: Any, batch: Any, *indexes: int) -> None:
        if self.is_listening and self.evaluation:
            if metrics := self.logged.of_evaluation(on_step=True):
                self.loop.log_metrics(metrics, self.stage, "summary")
            self.evaluation.report_batch(batch, output)

    def end_evaluation(self) -> None:
        with self.evaluating:
            for on_step in (True, False) if self.is_listening else ():
                self.loop.log_metrics(self.logged.of_evaluation(on_step=on_step), self.stage, "summary")

    def save_checkpoint(
        self, original: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        """`on_save_checkpoint` comes before the file exists, and without its path."""
        if not self.is_listening or internals.is_tuner_checkpoint(filepath):
            original(filepath, *args, **kwargs)
            return
        with self.saving():
            if not self.loop.may_save:
                return
            original(filepath, *args, **kwargs)
        self.loop.log_checkpoint(filepath, written=internals.background_save(self.trainer))

    def finish(self, error: BaseException | None) -> None:
        if self.is_started or error:
            super().finish(error)
        else:  # the Tuner's
            self.patches.close()
