"""What an adapter declares about the way in which its framework reads training data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    """How a framework reads its training data. Streams need it to know which batches were trained on.

    Args:
        ahead: Gives, at an iteration's end, the number of batches that are fetched but not finished.
        keeps_iterator: Whether a later epoch goes on with the data that an earlier one left.
        epoch_limit: Gives the number of batches after which an epoch drops the rest of its data.
        reenters_epoch: Whether a resume from an epoch's last batch enters that epoch again.
    """

    ahead: Callable[[], int] | None = None
    keeps_iterator: bool = False
    epoch_limit: Callable[[], float] | None = None
    reenters_epoch: bool = True


# A plain loop takes each batch when its turn has come.
PLAIN_LOOP = Reading(ahead=lambda: 0)
