"""How Lightning reads its training data."""

from typing import Any

from trainhooks import Reading


def reading_of(trainer: Any) -> Reading:
    def ahead() -> int:
        # Private. Data without a length is fetched one batch ahead, unless the step takes the iterator.
        return len(getattr(trainer.fit_loop._data_fetcher, "batches", ()))

    return Reading(ahead=ahead, epoch_limit=lambda: trainer.num_training_batches)
