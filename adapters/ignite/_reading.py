"""How an engine reads its training data."""

from typing import Any

from trainhooks import Reading


def reading_of(engine: Any) -> Reading:
    return Reading(ahead=lambda: 0, keeps_iterator=True)
