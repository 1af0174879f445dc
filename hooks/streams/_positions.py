"""The store of positions: which streams feed training, how far it has come, and where an iterator starts."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import Any

from trainhooks import Reading, Run, StateError, find_place, get_logger

from . import _reports
from ._pace import Ledger
from ._state import Position, Progress, Signature, refusal

log = get_logger(__name__)

_DOUBTS = {
    "unconfirmed": "the saved position assumes that a step takes one batch of this stream and that the rest "
    "were read ahead; a resume that shows otherwise is refused",
    "unknown": "steps take an uneven number of this stream's batches, so its position is not known and this "
    "checkpoint cannot resume it in mid-pass",
}


class PositionStore:
    """Shared by a plugin and its streams.

    Frameworks prefetch and users wrap streams, so neither "read" nor "passed to fit" means "trained on".
    Positions move only when an iteration ends, by the ledgers of the iterators that feed training.
    """

    def __init__(self) -> None:
        self._known: list[Signature] = []
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._forget_run()
        self.restore({})

    def _forget_run(self) -> None:
        self._run: Run | None = None
        self._reading = Reading()
        self._epoch: int | None = None
        self._epoch_is_new = False
        self._feeding: dict[str, Ledger] = {}
        self._read_lately: dict[Ledger, None] = {}
        self._watched: list[Ledger] = []  # open iterators, which may yet turn out to feed training
        self._undecided: list[str] = []  # their names, after an epoch's first step
        self._warned: set[tuple[str, str]] = set()
        self._refusal: StateError | None = None

    def restore(self, progress: Mapping[str, Progress], undecided: Collection[str] = ()) -> None:
        self._progress, self._feeding = dict(progress), {}
        self._resuming = set(progress)  # names whose position no batch of this run has moved yet
        self._loaded = bool(progress)  # the positions come from a checkpoint, and no run has used them up
        # Streams that were saved as if a step took at most one batch, which this run has yet to bear out.
        self._guessed = {*undecided, *(name for name, one in progress.items() if one.doubt == "unconfirmed")}

    def save(self) -> tuple[dict[str, Progress], list[str]]:
        """Each stream's progress, and the names of those that may have one which is not yet known."""
        progress = self._current()
        doubts = {name: progress[name].doubt for name in self._feeding if name in progress}
        for name, doubt in (doubts | dict.fromkeys(self._undecided, "unconfirmed")).items():
            if doubt and (name, doubt) not in self._warned:
                self._warned.add((name, doubt))
                log.warning(_DOUBTS[doubt], stream=name)
        return progress, self._undecided

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: vars(self)[name] for name in ("_known", "_resuming", "_loaded", "_guessed")}
        return {**kept, "_progress": self._current()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PositionStore.__init__(self)
        vars(self).update(state)

    # What the plugin hears.

    def start_run(self, run: Run) -> None:
        self._forget_run()
        self._run, self._reading = run, run.reading
        if run.kind == "fit" and not run.resumed:
            self.restore({})

    def start_epoch(self, epoch: int) -> None:
        self._epoch, self._epoch_is_new = epoch, True
        self._read_lately = {}  # a sanity check, or the last epoch's validation
        if self._reading.epoch_limit:
            # If the last epoch ended short of its limit, the rest of that pass must not be lost.
            self._progress = self._current()
            self._resuming.update(self._feeding)

    def finish_iteration(self) -> None:
        first, self._epoch_is_new = self._epoch_is_new, False
        if self._epoch is None or not (self._read_lately or self._feeding):
            return
        read, self._read_lately = list(self._read_lately), {}
        ahead = self._reading.ahead() if self._reading.ahead else None
        if self._watched or read != list(self._feeding.values()):
            self._choose_feeders(read, first)
            self._watch(read if ahead is not None else [], first, ahead)
        for name, ledger in self._feeding.items():
            self._advance(name, ledger, self._epoch, ahead)
        if self._run is not None and (turn := self._run.iteration % _reports.EVERY) < 2:
            # The metrics come an iteration later, when the other ranks have been heard.
            self._report(self._run, ranks=turn == 0, trackers=turn == 1)

    def end_epoch(self) -> None:
        self._epoch = None
        if self._run is not None:
            self._report(self._run, ranks=True, trackers=True)

    def _report(self, run: Run, *, ranks: bool, trackers: bool) -> None:
        for name, ledger in self._feeding.items():
            if ledger.metrics and self._trained(ledger.signature):
                if ranks:
                    _reports.tell_ranks(run, self._progress[name])
                if trackers:
                    run.log_metrics(ledger.metrics(_reports.with_news(run, self._progress[name]).position))

    def end_run(self) -> None:
        if self._run is not None and self._run.kind == "fit":
            self._progress = self._current()
            self._resuming, self._loaded = set(self._progress), False
        self._forget_run()
        # A framework or a traceback may hold on to an iterator for good.
        for iterator in list(self.iterators):
            iterator.suspend()

    def _advance(self, name: str, ledger: Ledger, epoch: int, ahead: int | None) -> None:
        position = ledger.finish_step(ahead)
        _, pace, doubt = ledger.count
        if name in self._guessed and doubt != "unconfirmed":
            self._guessed.discard(name)
            if doubt or (pace or 1) > 1:
                self._refusal = refusal(name, "it assumed one batch a step, and steps take more")
        if position:
            doubt = "unknown" if self._refusal else doubt
            self._progress[name] = Progress(
                ledger.signature, position, epoch, False, pace, doubt, ledger.pace.fills
            )
            self._resuming.discard(name)

    def _current(self) -> dict[str, Progress]:
        """The progress, with whether each pass should go on if a resumed run starts with the next epoch."""
        progress, reading = dict(self._progress), self._reading
        for name in self._feeding.keys() & progress.keys():
            if reading.epoch_limit:
                goes_on = progress[name].position.batches < reading.epoch_limit() * (progress[name].pace or 1)
            else:  # a plain loop shows that it keeps its iterator by keeping it open
                goes_on = reading.keeps_iterator or self._feeding[name].open
            progress[name] = progress[name]._replace(spans_epochs=goes_on)
        run = self._run
        return {name: _reports.with_news(run, one) for name, one in progress.items()} if run else progress

    # Which iterators feed training. Validation is read through in one go; training stays open.

    def _choose_feeders(self, read: list[Ledger], first: bool) -> None:
        likely = sorted((one for one in read if one.pending), key=lambda one: (not one.open, one.pending))
        familiar = [ledger for ledger in likely if self._trained(ledger.signature)]
        for ledger in familiar:
            name = ledger.signature.name
            current = self._feeding.get(name)
            # A batch prefetched for an epoch that then ended is never trained on.
            if current is None or not current.pending or (first and current not in read):
                self._feed(ledger)
            elif current is not ledger and current.ended and ledger.open:
                ledger.follow(current)
                self._feeding[name] = ledger
        # Halfway through an epoch, a new stream takes over only from one that has run out.
        used_up = bool(self._feeding) and not any(ledger.pending for ledger in self._feeding.values())
        if not familiar and (first or used_up):
            new = [one for one in likely if one.open and one.pending == likely[0].pending]
            earlier, self._progress, self._feeding = self._feeding, self._current(), {}
            for ledger in new:
                self._adopt(ledger, earlier)
            self._feeding = self._feeding or earlier

    def _watch(self, read: list[Ledger], first: bool, ahead: int | None) -> None:
        """An iterator that a second step comes back to feeds training too, at a pace of its own."""
        for ledger in read:
            if ledger not in self._watched:
                if first or not ledger.read_between_epochs:
                    self._watched.append(ledger)
            elif ledger.signature.name not in self._feeding:
                self._adopt(ledger, ())
        self._watched = [one for one in self._watched if one.open and one.signature.name not in self._feeding]
        for ledger in self._watched:
            ledger.finish_step(ahead)
        self._undecided = [
            one.signature.name for one in self._watched if first or one.signature.name in self._undecided
        ]

    def _adopt(self, ledger: Ledger, fed: Collection[str]) -> None:
        name = ledger.signature.name
        if name in self._feeding:
            log.warning("two streams feed training under one name; give each a name=", stream=name)
        elif name in self._resuming and name not in fed and not self._trained(ledger.signature):
            # An error in this event would be contained, so the next read raises it.
            self._refusal = self._mismatch(ledger.signature)
        elif name in self._guessed and name not in self._progress:
            self._refusal = refusal(name, "it was saved before the batches that a step takes were known")
        else:
            if self._run and self._run.resumed and name not in self._progress:
                log.warning("no saved position for this stream; it starts from its beginning", stream=name)
            self._feed(ledger)

    def _feed(self, ledger: Ledger) -> None:
        self._feeding[ledger.signature.name] = ledger
        if self._trained(ledger.signature):
            saved = self._progress[ledger.signature.name]
            ledger.pace.expected, ledger.pace.fills = saved.pace, saved.fills

    # What streams ask and tell.

    @property
    def in_run(self) -> bool:
        return self._run is not None

    @property
    def training(self) -> bool:
        return self._epoch is not None

    def place(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        if self._run is not None:
            return self._run.rank, self._run.world_size
        place = find_place()  # a framework may read before its run starts
        return (place.rank, place.world_size) if place.connected else (0, 1)

    def register(self, signature: Signature) -> None:
        if signature not in self._known:
            self._known.append(signature)

    def unregister(self, signature: Signature) -> None:
        """A stream has only served to make another, so a position is not waiting for it."""
        self._known = [known for known in self._known if known != signature]

    def start_of(self, signature: Signature) -> Position | None:
        """Where an iterator opened now starts, or None for a stream that has not fed training."""
        if not self._trained(signature):
            return None
        saved = self._progress[signature.name]
        at = saved.position
        if at.shares or signature.name not in self._resuming:
            goes_on = bool(at.shares)  # a stream without end has no next pass
        elif self._run is None or self._epoch is None:
            # Before an epoch starts, this can only be a guess, which the iterator corrects.
            goes_on = not at.finished and (self._run.kind == "fit" if self._run else self._loaded)
        elif at.finished:
            goes_on = self._epoch == saved.epoch and self._reading.reenters_epoch
        else:
            goes_on = self._epoch == saved.epoch or saved.spans_epochs
        if goes_on and saved.doubt == "unknown" and self.training and signature.name not in self._feeding:
            raise refusal(signature.name, "steps took an uneven number of batches, so it is not known")
        return at if goes_on else Position(at.pass_index + 1, ranks=at.ranks, orders=at.orders)

    def note_read(self, ledger: Ledger) -> None:
        """Record a request for a batch, and refuse it if the saved position has proved to be wrong."""
        if self._epoch is None:
            ledger.read_between_epochs = True
            return
        self._read_lately[ledger] = None
        name = ledger.signature.name
        if self._refusal is not None:
            raise self._refusal
        if name in self._resuming and not any(one.name == name and self._trained(one) for one in self._known):
            raise self._mismatch(ledger.signature)

    def note_end(self, ledger: Ledger, start: Position) -> None:
        """If this was the rest of a resumed pass, the next iterator starts a new one."""
        name = ledger.signature.name
        if start.batches and name in self._resuming and (self.training or not ledger.handed_out):
            self._resuming.discard(name)
            if ledger.handed_out:
                self._feed(ledger)

    def _trained(self, signature: Signature) -> bool:
        saved = self._progress.get(signature.name)
        if saved is None or saved.signature == signature:
            return saved is not None
        # With another batch size it is the same stream, unless the one that was saved is here as well.
        return saved.signature not in self._known and not signature.differences(saved.signature)

    def _mismatch(self, signature: Signature) -> StateError:
        reasons = "; ".join(signature.differences(self._progress[signature.name].signature))
        return refusal(signature.name, reasons, "Read the same data with the same options")
