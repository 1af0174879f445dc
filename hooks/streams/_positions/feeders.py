"""Which iterators feed training, and where their streams stand after each step.

Frameworks prefetch and users wrap streams, so neither "read" nor "passed to fit" means "trained on".
Validation is read through in one go, while an iterator that feeds training stays open.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from trainhooks import Run, get_logger

from .._state import Progress, Replay
from .pace import Ledger, Track

log = get_logger(__name__)


def _likeliest_first(ledger: Ledger) -> tuple[bool, bool, bool, int]:
    return not ledger.open, not ledger.leads_epoch, not ledger.is_familiar, ledger.handed_out


class Feeders:
    def __init__(self, *, replays: bool) -> None:
        self.tracks: dict[str, Track] = {}
        self._ahead = 0  # the items that the framework held for later, at the last step's end
        self._one_each = True  # whether each item that it has fetched took exactly one batch
        self._replays = replays  # whether the last step's counts were not known

    def newcomers(
        self, read: Collection[Ledger], ahead: int, iteration: int, *, first: bool
    ) -> Iterator[Ledger]:
        """Those of the iterators read in this step that turn out to feed training. Add each at once."""
        new = set(read) - {track.ledger for track in self.tracks.values()}
        if first and len(new) == len(read) and any(ledger.leads_epoch and ledger.may_feed for ledger in new):
            # The user's code has started again, and what it had read ahead for the last epoch is gone.
            self.tracks = {name: one for name, one in self.tracks.items() if one.beside and one.ledger.open}
            self._ahead = 0
            self._one_each = True
        self._one_each &= sum(one.handed_out - one.noted for one in read) == 1 + ahead - self._ahead
        self._ahead = ahead
        for ledger in sorted(read, key=_likeliest_first):
            ledger.noted = ledger.handed_out
            track = self.tracks.get(ledger.signature.name)
            if ledger not in new or not ledger.may_feed:
                continue
            if track is None:
                came_back = ledger.first_read_at != iteration - 1
                is_sure = came_back or self._one_each or (first and ledger.handed_out == 1)
                if (first and ledger.leads_epoch) or (ledger.open and is_sure):
                    yield ledger
            elif track.ended and ((ledger.open and ledger.is_familiar) or track.is_used_up()):
                yield ledger
            elif first and ledger.open and ledger.leads_epoch:
                log.warning(
                    "two streams feed training under one name; give each a name=",
                    stream=ledger.signature.name,
                )

    def add(self, ledger: Ledger, iteration: int) -> None:
        name = ledger.signature.name
        old = self.tracks.get(name)
        if old and old.ledger.exhausted and (not old.is_used_up() or len(self.tracks) > 1):
            old.follow(ledger)
            return
        # The user's code may read a stream well before it has passed on the last of the one before.
        succeeds = any(other.ended for other in self.tracks.values() if other is not old)
        beside = old.beside if old else not (ledger.leads_epoch or succeeds)
        steps = max(iteration - 1 - (ledger.first_read_at or 0), 0)
        self.tracks[name] = Track(ledger, steps, beside=beside, uneven=succeeds)
        if ledger.resumes and ledger.resumes.replay:
            self._one_each = False

    def count(
        self, run: Run, ahead: int, tensors: Collection[Any], read_in_step: Mapping[Ledger, bool]
    ) -> dict[str, Progress]:
        """One more step is over. If one count is not known, all streams go back to their opening."""
        tracks = self.tracks.values()
        counts = {track: track.count(ahead, tensors, read_in_step.get(track.ledger)) for track in tracks}

        def any_moved() -> bool:
            return any(count and count > track.finished for track, count in counts.items())

        for track in tracks:
            if counts[track] is None and (self._one_each or (track.beside and any_moved())):
                counts[track] = track.read_for_step()
        steps = max((track.steps for track in tracks if not track.beside), default=0)
        # A first step may have used only part of its batch. That is not ruled out if earlier steps did.
        self._replays = not any_moved() or None in counts.values() or (steps == 1 and self._replays)
        progress = {}
        for name, track in self.tracks.items():
            position = track.settle(counts[track])
            progress[name] = Progress(track.ledger.signature, position or track.roughly(), run.epoch)
            if position and (not self._replays or track.steps > steps):
                progress[name] = progress[name]._replace(least_reads=track.least_reads())
            else:
                progress[name] = progress[name]._replace(
                    replay=Replay(track.start, steps or track.steps, run.world_size, track.pace == 0),
                    least_reads=(0, track.read) if track.on_this_thread else None,
                )
        return progress

    def belying(self) -> list[str]:
        """The streams whose reads show that the position from which they resumed was wrong."""
        return [name for name, track in self.tracks.items() if track.belies_resume(self._one_each)]
