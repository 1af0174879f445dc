"""What the runs of a trainer and of an evaluator have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ignite.handlers.checkpoint import CheckpointEvents

from .._patches import Patches
from .._reporter import Reporter
from . import _internals as internals
from . import _monai as monai


class EngineReporter(Reporter):
    framework = "ignite"
    is_started = False
    # Whether every rank runs the same checkpoint handlers, so that they can meet in them.
    saves_on_all_ranks = False

    def catch_up(self) -> None:
        self.report_summary()

    def report_summary(self) -> None:
        """Report what was written to `state.metrics`. An evaluation puts its own function here."""

    def start(self, **counts: Any) -> None:
        if not self.is_started:
            self.is_started = True
            given = self.link.settings
            run = self.loop.run
            self.name_parts(*monai.parts_of(self.trainer))
            self.loop.name_parts(
                given.get("model", run.model),
                given.get("optimizers") or run.optimizers,
                given.get("scaler", run.scaler),
            )
            self.loop.start(**counts)

    def watch_saves(self, engine: Any, patches: Patches) -> None:
        """Follow the checkpoints that an engine's handlers save."""
        if not engine.has_registered_events(CheckpointEvents.SAVED_CHECKPOINT):
            engine.register_events(*CheckpointEvents)
        patches.enter_context(engine.add_event_handler(CheckpointEvents.SAVED_CHECKPOINT, self._announce))
        for checkpoint in internals.checkpoints_of(engine):
            self.watch_checkpoint(checkpoint, patches)

    def watch_checkpoint(self, checkpoint: Any, patches: Patches, *, is_monais: bool = False) -> None:
        def save(original: Callable[[Any], None], engine: Any) -> None:
            self.start()
            if self.saves_on_all_ranks and engine is self.trainer and self.holds_hooks(checkpoint):
                self.loop.should_stop(sync=True)
            if not self.loop.check_save():
                return
            # A plain Checkpoint on a trainer is for resuming, and gets the model as it is.
            if is_monais or monai.is_monai(checkpoint.save_handler, "_DiskSaver"):
                with self.saving(on_all_ranks=False):
                    original(engine)
            else:
                original(engine)

        if not hasattr(checkpoint, "_trainhooks_call"):
            patches.wrap(checkpoint, "__call__", save)

    def holds_hooks(self, checkpoint: Any) -> bool:
        return any(one is self.link.hooks for one in checkpoint.to_save.values())

    def _announce(self) -> None:
        if path := internals.path_being_saved():
            self.start()
            self.loop.log_checkpoint(path)
