"""How the Trainer reads its data, and what it needs to read a stream."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import transformers.trainer as trainer_module
from transformers import Trainer

from trainhooks import Reading, streams


class Window:
    """The Trainer fetches all the batches of an update before it trains on the first."""

    untrained = 0

    def reading(self) -> Reading:
        # Entering an epoch that has no batches left, it would take the data for empty.
        return Reading(ahead=lambda: self.untrained, keeps_iterator=True, reenters_epoch=False)


def is_stream(data: object) -> bool:
    # Asking for the class would load Arrow, which a job without streams may not have.
    return "pyarrow" in sys.modules and "cloudpickle" in sys.modules and isinstance(data, streams.TorchStream)


class ReadsStreams:
    """A stream batches, shares out and resumes by itself, so the Trainer must do none of that for it."""

    def _run_epoch(self: Any, *args: Any, **kwargs: Any) -> None:
        """Private to transformers. It ends a resumed epoch by its own count, which other batches upset."""
        if not is_stream(stream := kwargs["train_dataloader"]):
            super()._run_epoch(*args, **kwargs)  # type: ignore[misc]
            return
        done = kwargs["epoch"] * kwargs["steps_in_epoch"] + kwargs["steps_trained_in_current_epoch"]
        if done != self._trainhooks.training.loop.run.iteration:
            kwargs["steps_trained_in_current_epoch"] = 0
        # Only the newest versions skip through a method that a subclass could replace.
        skip = trainer_module.skip_first_batches
        trainer_module.skip_first_batches = lambda data, count: data if data is stream else skip(data, count)
        try:
            super()._run_epoch(*args, **kwargs)  # type: ignore[misc]
        finally:
            trainer_module.skip_first_batches = skip

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Private to transformers. Training, evaluation and prediction all get their loaders here."""
        if is_stream(dataset):
            return dataset
        return super()._get_dataloader(dataset, *args, **kwargs)  # type: ignore[misc]


def let_trl_take_streams() -> None:
    """TRL's `SFTTrainer` refuses all but `datasets` objects in `__init__`, before an adapter can be attached.

    So that method is wrapped, now or when TRL defines the class. It is unchanged for any other data.
    """

    def on_subclass(kind: Any, /, **kwargs: Any) -> None:
        super(Trainer, kind).__init_subclass__(**kwargs)
        _wrap_sft_trainer(kind)

    Trainer.__init_subclass__ = classmethod(on_subclass)
    _wrap_sft_trainer(Trainer)


def _wrap_sft_trainer(kind: Any) -> None:
    for subclass in kind.__subclasses__():
        _wrap_sft_trainer(subclass)
    if (kind.__module__, kind.__name__) != ("trl.trainer.sft_trainer", "SFTTrainer"):
        return
    original = kind.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(self, *args, **kwargs)
        given = {name: data for name, data in call.arguments.items() if _holds_stream(data)}
        call.arguments.update({name: _tokenised_row() for name in given})
        original(*call.args, **call.kwargs)
        vars(self).update(given)

    kind.__init__ = init


def _holds_stream(data: object) -> bool:
    return is_stream(data) or (type(data) is dict and bool(data) and all(map(is_stream, data.values())))


def _tokenised_row() -> Any:
    """What TRL may look at and prepare in place of a stream."""
    from datasets import Dataset

    return Dataset.from_dict({"input_ids": [[0, 0]], "labels": [[0, 0]]})
