"""What the Trainer needs to read a stream."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from transformers import Trainer

from trainhooks import streams


def is_stream(data: object) -> bool:
    # Asking for the class would load Arrow, which a job without streams may not have.
    return "pyarrow" in sys.modules and "cloudpickle" in sys.modules and isinstance(data, streams.TorchStream)


def loader_or_stream(
    link: object, trainer: object, original: Any, dataset: Any, *args: Any, **kwargs: Any
) -> Any:
    """A stream batches, shares out and resumes by itself, so the Trainer must do none of that for it."""
    return dataset if is_stream(dataset) else original(dataset, *args, **kwargs)


def let_trl_take_streams() -> None:
    """TRL's `SFTTrainer` refuses all but `datasets` objects in `__init__`, before an adapter can be attached.

    So that method is wrapped, now or when TRL defines the class. It is unchanged for any other data.
    """
    earlier = vars(Trainer).get("__init_subclass__")  # `trainhooks run` has one

    def on_subclass(kind: Any, /, **kwargs: Any) -> None:
        (earlier.__get__(None, kind) if earlier else super(Trainer, kind).__init_subclass__)(**kwargs)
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
