"""How the Trainer reads its training data."""

from typing import Any

from trainhooks import Reading


def reading_of(trainer: Any) -> Reading:
    return Reading(keeps_iterator=True, reenters_epoch=False)
