"""Sets Lightning's loops to where the hooks' checkpoint stands. All of this is private to Lightning.

Lightning guesses at a resume from how far its counters are apart. Here they are set level, as between two
batches, and whatever the checkpoint came before is made up for.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .._patches import Patches
from .._reporter import StandIn

_STAGES = ("ready", "started", "processed", "completed")


def _set_level(tracker: Any, count: int, stages: tuple[str, ...] = _STAGES) -> None:
    vars(tracker).update(dict.fromkeys(stages, count))


class Resumption:
    def __init__(self, training: Any) -> None:
        self._training = training
        self._trainer = training.trainer
        self._fit_loop = training.trainer.fit_loop
        self._epoch_loop = self._fit_loop.epoch_loop
        self._point: Any = None  # until the resumed run has opened its data
        self._opened: list[Any] = []
        self._steps_logged_before = -1
        self.batch_in_hand = 0  # its iteration
        self.is_validated = False  # since that batch
        training.patches.wrap(self._fit_loop, "_load_combined_loader_states", self._follow_loaders)
        training.patches.wrap(self._epoch_loop, "on_run_start", self._start_batches)

    # What a checkpoint must know

    def before_batch(self) -> None:
        self.batch_in_hand = self._training.loop.run.iteration + 1
        self.is_validated = False
        self._steps_logged_before = self._epoch_loop._batches_that_stepped

    def is_epoch_ending(self) -> bool:
        """The logger connector's `on_epoch_end` also ends each validation."""
        epochs = self._fit_loop.epoch_progress.total
        return bool(epochs.processed > epochs.completed and self._trainer.training)

    def note(self) -> Any:
        """What of its last batch's aftermath a resume must do, and the metrics that this may look at."""
        is_last = self._training.loop.run.checkpoint_iteration == self.batch_in_hand
        is_pending = is_last and self._steps_logged_before == self._epoch_loop._batches_that_stepped
        metrics = self._trainer._logger_connector._callback_metrics
        numbers = tuple(
            (name, float(value))
            for name, value in metrics.items()
            if torch.is_tensor(value) and value.numel() == 1
        )
        return is_pending, self.is_validated, numbers

    # Before the loops run

    def _follow_loaders(self, original: Callable[[], None] = lambda: None) -> None:
        original()
        combined = self._fit_loop._combined_loader
        step = self._trainer.lightning_module.training_step
        if combined is not None and "dataloader_iter" not in inspect.signature(step).parameters:
            # `trainer.train_dataloader` reads another attribute, and so stays the user's.
            combined._flattened = [
                data
                if isinstance(data, StandIn)
                else StandIn(data, functools.partial(self._open, data, slot))
                for slot, data in enumerate(combined.flattened)
            ]

    def _unfollow_loaders(self) -> None:
        if (combined := self._fit_loop._combined_loader) is not None:
            combined._flattened = [
                one.original if isinstance(one, StandIn) else one for one in combined.flattened
            ]

    def _open(self, data: Any, slot: int) -> Any:
        training = self._training
        if training.callback not in self._trainer.callbacks:  # the Tuner
            return data
        if self._point or (training.is_loaded and not training.is_started):
            return ()  # Lightning opens it before it has set the sampler's epoch, so we open it again
        opened = training.loop.open(data, slot=slot)
        self._opened.append(opened.whole_length and opened.length - opened.batches_left)
        return opened

    def set_counters(self, patches: Patches) -> None:
        self._follow_loaders()
        patches.callback(self._unfollow_loaders)
        epochs = self._fit_loop.epoch_progress
        batches = self._epoch_loop.batch_progress
        point = self._training.loop.resume_point
        if point and not (self._training.is_loaded or point.iteration == batches.total.processed > 0):
            point = None
        is_ended = epochs.total.processed == epochs.total.started
        if point and is_ended and not (point.ranks or point.epoch_finished):
            point = point._replace(epoch_finished=True)  # the first release counted a stopped epoch as ended
        if point is None and not (is_ended and batches.is_last_batch):
            return
        self._point = point
        epoch = point.epoch if point else epochs.total.started
        for tracker in (epochs.total, epochs.current):
            _set_level(tracker, epoch)
            if point and not point.epoch_finished:
                _set_level(tracker, epoch - 1, ("processed", "completed"))
        if point and point.note is None:
            self._point = point._replace(note=(batches.total.completed < batches.total.processed, False, ()))
        _set_level(batches.total, point.iteration if point else batches.total.processed)
        for loop in (self._fit_loop, self._epoch_loop, self._epoch_loop.val_loop):
            loop.on_iteration_done()  # which says that it is not restarting

    # In the first epoch

    def before_epoch(self) -> None:
        point = self._point
        if point is None:
            return
        if every := self._trainer.reload_dataloaders_every_n_epochs:  # as an unbroken run would, and when
            epoch = self._trainer.current_epoch
            self._fit_loop._last_train_dl_reload_epoch = epoch - (epoch % every or every)
        if not point.epoch_finished:
            self._fit_loop._restart_stage = "restarted_mid_epoch"
        elif self._trainer.current_epoch:
            self._point = None

    def _start_batches(self, original: Callable[[Any], None], fetcher: Any) -> None:
        training = self._training
        point, self._point = self._point, None
        self._opened.clear()
        if point and not self._trainer.current_epoch:
            iter(fetcher)
        original(fetcher)
        if point and not point.epoch_finished:
            self._go_on(point, fetcher)
        if training.is_listening and not self._epoch_loop._num_ready_batches_reached():
            training.settle()

    def _go_on(self, point: Any, fetcher: Any) -> None:
        trainer = self._trainer
        batches = self._epoch_loop.batch_progress
        # On another number of ranks, the same rows may make another number of batches.
        is_counted = len(self._opened) == 1 and self._opened[0] is not None
        done = self._opened[0] if is_counted else point.batches_done
        _set_level(batches.current, done)
        fetcher.fetched += done
        batches.is_last_batch = fetcher.done or done >= trainer.num_training_batches
        is_pending, is_validated, numbers = point.note
        trainer._logger_connector._callback_metrics.update(
            {name: torch.tensor(value) for name, value in numbers}
        )
        if batches.is_last_batch:
            self._forgive_epoch_end()
        if is_pending:
            self.batch_in_hand = point.iteration
            self._steps_logged_before = self._epoch_loop._batches_that_stepped
            self._epoch_loop._skip_next_val = is_validated
            self._epoch_loop.on_advance_end(fetcher)

    def _forgive_epoch_end(self) -> None:
        trainer = self._trainer
        patches = self._training.patches.enter_context(Patches())
        for owner in (trainer.lightning_module, *trainer.callbacks):
            if owner not in trainer.checkpoint_callbacks:
                patches.wrap(owner, "on_train_epoch_end", self._training.call_without_batches)
        patches.wrap(self._fit_loop, "on_iteration_done", lambda original: (patches.close(), original()))
