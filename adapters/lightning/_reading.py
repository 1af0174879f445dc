"""How Lightning reads its training data."""

from typing import Any

from trainhooks import Reading


def reading_of(trainer: Any) -> Reading:
    return Reading(epoch_limit=lambda: trainer.num_training_batches)
