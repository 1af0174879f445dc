"""What adapters tell a run of the training that they find."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from trainhooks import ConfigError, Loop


def name_found_parts(loop: Loop, model: Any, optimizers: Any = (), scaler: Any = None) -> None:
    """A framework may hold objects of other kinds, such as DeepSpeed's optimizers. Those stay unknown."""
    for parts in ((model, optimizers, scaler), (model,)):
        with contextlib.suppress(ConfigError):
            loop.name_parts(*parts)
            return


def batches_in(steps: int, epoch_length: int | None, accumulation: int) -> tuple[int, int]:
    """The batches and the whole epochs in so many updates, if each epoch's last update may be short."""
    epochs, steps = divmod(steps, math.ceil(epoch_length / accumulation)) if epoch_length else (0, steps)
    return epochs * (epoch_length or 0) + steps * accumulation, epochs
