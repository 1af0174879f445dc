"""How the Trainer reads its training data."""

from trainhooks import Reading


class Window:
    """The Trainer fetches all the batches of an update before it trains on the first."""

    untrained = 0

    def reading(self) -> Reading:
        # Entering an epoch that has no batches left, it would take the data for empty.
        return Reading(ahead=lambda: self.untrained, keeps_iterator=True, reenters_epoch=False)
