"""Follows which batches training has finished, and says where a new reading of a stream starts."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from trainhooks import Run, StateError, get_logger

from ._state import Position, Progress, Signature

log = get_logger(__name__)


@dataclass(eq=False)
class Ledger:
    """What one iterator has handed out that training has not finished. It outlives the iterator."""

    signature: Signature
    # Nobody takes from a validation stream's ledger, hence the bound. No prefetcher comes near it.
    pending: deque[Position] = field(default_factory=lambda: deque(maxlen=65_536))
    open: bool = True


class Suspendable(Protocol):
    def suspend(self) -> None: ...


class Tracker:
    """Shared by a plugin and its streams.

    Frameworks prefetch and users wrap streams, so neither "read" nor "passed to fit" means "trained
    on". Each finished iteration instead takes one position from the ledgers that feed training.
    """

    def __init__(self) -> None:
        self._progress: dict[str, Progress] = {}
        self._resuming: set[str] = set()  # names whose position no batch of this run has moved yet
        self._loaded = False  # the positions come from a checkpoint, and no run has used them up
        self._known: list[Signature] = []
        self._forget_run()
        self._readings: weakref.WeakSet[Suspendable] = weakref.WeakSet()

    def _forget_run(self) -> None:
        self._run: Run | None = None
        self._epoch: int | None = None
        self._feeding: dict[str, Ledger] = {}
        self._read_lately: dict[Ledger, None] = {}
        self._epoch_is_new = False
        self._refusal: StateError | None = None

    def __getstate__(self) -> tuple[Any, ...]:
        return self.progress(), self._resuming, self._loaded, self._known

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Tracker.__init__(self)
        self._progress, self._resuming, self._loaded, self._known = state

    # What the plugin hears.

    def start_run(self, run: Run) -> None:
        self._forget_run()
        self._run = run
        if run.kind == "fit" and not run.resumed:
            self.restore({})

    def start_epoch(self, epoch: int) -> None:
        self._epoch, self._epoch_is_new = epoch, True
        self._read_lately = {}  # a sanity check, or the last epoch's validation
        if self._run and self._run.framework == "lightning":
            # After some resumes it ends an epoch early, and the rest of that pass must not be lost.
            self._progress = self.progress()
            self._resuming.update(self._feeding)

    def finish_batch(self) -> None:
        if self._epoch is None or not (self._read_lately or self._feeding):
            self._epoch_is_new = False
            return
        read, self._read_lately = self._read_lately, {}
        self._choose_feeders(list(read))
        self._epoch_is_new = False
        for name, ledger in self._feeding.items():
            if ledger.pending:
                self._progress[name] = Progress(
                    ledger.signature, ledger.pending.popleft(), self._epoch, False
                )
                self._resuming.discard(name)

    def end_epoch(self) -> None:
        self._epoch = None

    def end_run(self) -> None:
        if self._run is not None and self._run.kind == "fit":
            self._progress = self.progress()
            self._resuming, self._loaded = set(self._progress), False
        self._forget_run()
        # A framework or a traceback may hold on to an iterator for good.
        for reading in list(self._readings):
            reading.suspend()

    def progress(self) -> dict[str, Progress]:
        progress = dict(self._progress)
        for name, ledger in self._feeding.items():
            progress[name] = replace(progress[name], spans_epochs=self._goes_on(ledger, progress[name]))
        return progress

    def restore(self, progress: Mapping[str, Progress]) -> None:
        self._progress, self._resuming, self._loaded = dict(progress), set(progress), bool(progress)
        self._feeding = {}

    def _goes_on(self, ledger: Ledger, progress: Progress) -> bool:
        """Whether the pass should be continued if a resumed run starts with the next epoch."""
        framework = self._run.framework if self._run else None
        if self._run and framework == "lightning":
            # It leaves a pass on purpose only at `limit_train_batches`; a stop also ends its epoch.
            limit = getattr(self._run.native, "num_training_batches", 0)
            return bool(progress.position.batches < limit)
        # Ignite keeps one iterator across epochs. A plain loop shows it by keeping one open.
        return framework in ("ignite", "transformers") or ledger.open

    def _choose_feeders(self, read: Collection[Ledger]) -> None:
        """Decide which of the iterators that were read during this iteration supplied its batch.

        Validation is read through in one go; training is read a batch at a time and stays open.
        """
        likely = sorted(
            (one for one in read if one.pending), key=lambda one: (not one.open, len(one.pending))
        )
        familiar = [ledger for ledger in likely if self._trained(ledger.signature)]
        for ledger in familiar:
            current = self._feeding.get(ledger.signature.name)
            # A batch prefetched for an epoch that then ended is never trained on.
            if current is None or not current.pending or (self._epoch_is_new and current not in read):
                self._feeding[ledger.signature.name] = ledger
        if familiar:
            return
        # Halfway through an epoch, a new stream can only follow one that has run out.
        used_up = bool(self._feeding) and not any(ledger.pending for ledger in self._feeding.values())
        if self._epoch_is_new or used_up:
            self._adopt([one for one in likely if one.open and len(one.pending) == len(likely[0].pending)])

    def _adopt(self, ledgers: list[Ledger]) -> None:
        adopted: dict[str, Ledger] = {}
        for ledger in ledgers:
            name = ledger.signature.name
            if name in adopted:
                log.warning("two streams feed training under one name; give each a name=", stream=name)
            elif name in self._resuming and name not in self._feeding:
                # An error in this event would be contained, so the next read raises it.
                self._refusal = self._mismatch(ledger.signature)
            else:
                adopted[name] = ledger
                if self._run and self._run.resumed and name not in self._progress:
                    log.warning(
                        "no saved position for this stream; it starts from its beginning", stream=name
                    )
        if adopted:
            self._progress = self.progress()
            self._feeding = adopted

    # What streams ask.

    @property
    def in_run(self) -> bool:
        return self._run is not None

    @property
    def training(self) -> bool:
        return self._epoch is not None

    def rank(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        if self._run is not None:
            return self._run.rank, self._run.world_size
        # Lightning reads before its run starts.
        distributed = sys.modules.get("torch.distributed")
        if distributed is not None and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        return 0, 1

    def register(self, signature: Signature) -> None:
        if signature not in self._known:
            self._known.append(signature)

    def watch(self, reading: Suspendable) -> None:
        self._readings.add(reading)

    def start_of(self, signature: Signature) -> Position | None:
        """Where an iterator opened now starts, or None for a stream that has not fed training."""
        if not self._trained(signature):
            return None
        saved = self._progress[signature.name]
        at = saved.position
        if signature.name not in self._resuming:
            goes_on = False
        elif self._run is None or self._epoch is None:
            # Before an epoch starts, this can only be a guess, which `Reading` corrects.
            goes_on = not at.finished and (self._run.kind == "fit" if self._run else self._loaded)
        elif at.finished:
            # A plain loop enters the saved epoch again. The Trainer would take no batches for no data.
            goes_on = self._epoch == saved.epoch and self._run.framework != "transformers"
        else:
            goes_on = self._epoch == saved.epoch or saved.spans_epochs
        return at if goes_on else at.next_pass()

    def note_read(self, ledger: Ledger) -> None:
        """Record a request for a batch, and refuse it if the saved position is for another stream."""
        if self._epoch is None:
            return
        self._read_lately[ledger] = None
        name = ledger.signature.name
        if self._refusal is not None:
            raise self._refusal
        if name in self._resuming and self._progress[name].signature not in self._known:
            raise self._mismatch(ledger.signature)

    def note_nothing_left(self, signature: Signature) -> None:
        """The resumed epoch had no batches left, so the next iterator starts a new pass."""
        self._resuming.discard(signature.name)

    def _trained(self, signature: Signature) -> bool:
        saved = self._progress.get(signature.name)
        return saved is not None and saved.signature == signature

    def _mismatch(self, signature: Signature) -> StateError:
        reasons = "; ".join(signature.differences(self._progress[signature.name].signature))
        return StateError(
            f"The saved position of stream {signature.name!r} cannot be used: {reasons}. Read the same "
            "data with the same options, or give this stream another name= to start it from its beginning."
        )
