"""The store of positions: how far training has come through each stream, and where an iterator starts."""

import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

from trainhooks import Reading, Run, StateError, find_place, get_logger
from trainhooks.support import WarnOnce

from .._state import Position, Progress, Signature, refusal
from .bookmarks import tell_ranks, with_news
from .feeders import Feeders
from .pace import TRIAL_STEPS, Ledger, tensors_in

log = get_logger(__name__)

METRICS_EVERY = 20  # iterations; by default the ranks agree as often
DECLARE = "If each step takes N batches, pass per_step=N to to_torch()"


class PositionStore:
    """Shared by a plugin and its streams. Positions move only when an iteration ends."""

    def __init__(self) -> None:
        self.known: list[Signature] = []  # of the streams that were made, and may be trained on
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._enter(None)
        self.restore({})

    def _enter(self, run: Run | None) -> None:
        self._run = run
        self._reading = run.reading if run else Reading()
        self._epoch: int | None = None
        self._read_lately: dict[Ledger, bool] = {}  # and whether the step itself has read it
        self._epoch_is_new = False  # until its first step is over
        self._in_step: list[Any] | None = None  # the tensors that the step in hand trains on
        self._counted = run.iteration if run else 0  # the last iteration that has moved the positions
        self._refusal: StateError | None = None
        self._steps_to_drop: int | None = None  # once a resumed run has said where its data stands
        self._warn_once = WarnOnce(log)

    def restore(self, progress: Mapping[str, Progress]) -> None:
        self._progress = dict(progress)
        self._history = deque([(0, self._progress)])  # after each iteration since the last update
        self._feeders = Feeders(replays=any(one.replay for one in progress.values()))
        self._resuming = set(progress)  # names whose position no batch of this run has moved yet
        self._loaded = bool(progress)  # the positions come from a checkpoint, and no run has used them up

    def save(self) -> dict[str, Progress]:
        """The progress at the last update, since a checkpoint holds no gradients."""
        progress = self._completed(self._at_last_update())
        for name, one in progress.items():
            if one.replay and one.replay.steps > TRIAL_STEPS:
                self._warn_once(
                    f"a resume will read this stream again from where your code opened it. {DECLARE}",
                    stream=name,
                )
        return progress

    def __getstate__(self) -> dict[str, Any]:
        return {
            "progress": self.save(),
            "known": self.known,
            "_resuming": self._resuming,
            "_loaded": self._loaded,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        PositionStore.__init__(self)
        self.restore(state.pop("progress"))
        vars(self).update(state)

    # What the plugin hears.

    def start_run(self, run: Run) -> None:
        self._enter(run)
        if run.kind == "fit" and not run.resumed:
            self.restore({})

    def start_epoch(self, epoch: int) -> None:
        self._progress = self._completed(self._progress)
        self._history.append((self._counted, self._progress))
        self._epoch = epoch
        self._epoch_is_new = True
        self._in_step = None
        self._read_lately = {}  # a sanity check, or the last epoch's validation
        if self._reading.epoch_limit:
            # If the last epoch ended short of its limit, the rest of that pass must not be lost.
            self._resuming.update(name for name in self._feeders.tracks if not self._progress[name].replay)

    def start_step(self, batch: Any) -> None:
        self._in_step = list(tensors_in(batch))

    def finish_iteration(self, iteration: int | None = None) -> None:
        run = self._run
        iteration = run.iteration if run and iteration is None else iteration or 0
        if run is None or iteration <= self._counted:
            return
        self._counted = iteration
        read = self._read_lately
        self._read_lately = {}
        if self.training and (read or self._feeders.tracks):
            ahead = self._reading.ahead() if self._reading.ahead else 0
            for ledger in self._feeders.newcomers(read, ahead, iteration, first=self._epoch_is_new):
                self._adopt(run, ledger)
            self._progress = self._progress | self._feeders.count(run, ahead, self._in_step or (), read)
            self._resuming -= self._feeders.tracks.keys()
            for name in self._feeders.belying():
                reason = "your code between it and the loop does not keep the pace that this position assumes"
                self._refusal = refusal(name, reason, f"Resume with the same code. {DECLARE}")
            self._history.append((iteration, self._progress))
            tell_ranks(run, self._at_last_update())
            if iteration % METRICS_EVERY == 1:  # an iteration after the other ranks have been heard
                self._log_metrics()
        self._steps_to_drop = 0
        self._epoch_is_new = False
        self._in_step = None

    def end_epoch(self) -> None:
        if self._epoch_is_new and self._read_lately and not any(one.open for one in self._read_lately):
            self._resuming.clear()  # the resumed epoch had no step left, and its iterators are gone
        self._steps_to_drop = self._steps_to_drop and 0
        self._epoch = None
        self._log_metrics()

    def end_run(self) -> None:
        if self._run and self._run.kind == "fit":
            self.restore(self._completed(self._at_last_update()))
            self._loaded = False
        self._enter(None)
        # A framework or a traceback may hold on to an iterator for good.
        for iterator in list(self.iterators):
            iterator.suspend()

    def _log_metrics(self) -> None:
        for name, track in self._feeders.tracks.items():
            if self._run and track.ledger.metrics:
                self._run.log_metrics(
                    track.ledger.metrics(with_news(self._run, self._progress[name]).position)
                )

    def _at_last_update(self) -> dict[str, Progress]:
        last = self._run.checkpoint_iteration if self._run else 0
        self.finish_iteration(last)  # a step may fail, or be saved in, after its update
        while len(self._history) > 1 and self._history[1][0] <= last:
            self._history.popleft()
        return self._history[0][1]

    def _completed(self, progress: Mapping[str, Progress]) -> dict[str, Progress]:
        """With other ranks' bookmarks, and with whether a pass goes on in the next epoch."""
        completed = dict(progress)
        reading = self._reading
        for name, track in self._feeders.tracks.items():
            if name not in progress or self._epoch not in (None, progress[name].epoch):
                continue  # it was completed when its epoch ended
            if reading.epoch_limit:
                steps = max(progress[name].position.batches / (track.pace or 1), track.steps)
                goes_on = steps < reading.epoch_limit()
            else:  # a plain loop shows that it keeps its iterator by keeping it open
                goes_on = reading.keeps_iterator or track.ledger.open
            completed[name] = with_news(self._run, progress[name])._replace(spans_epochs=goes_on)
        return completed

    def _adopt(self, run: Run, ledger: Ledger) -> None:
        name = ledger.signature.name
        saved = self._progress.get(name)
        if saved and name in self._resuming and self._loaded and not ledger.is_familiar:
            # An error in this event would be contained, so the next read raises it.
            self._refusal = self._mismatch(ledger.signature)
            return
        if run.resumed and not saved:
            log.warning("no saved position for this stream; it starts from its beginning", stream=name)
        if saved and len(ledger.start.mixes) > len(saved.position.mixes) > 0:
            weights = zip(ledger.start.parts, ledger.start.mixes[-1][1], strict=True)
            key = f"stream/{name}/after_iteration_{ledger.first_read_at}"
            run.log_params({f"{key}/{part[0]}": weight or 0.0 for part, weight in weights})
        self._feeders.add(ledger, self._counted)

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
        if signature not in self.known:
            self.known.append(signature)

    def start_of(self, signature: Signature) -> Position | None:
        """Where an iterator opened now starts, or None at the beginning."""
        # A framework may open its data before a fit that then starts over.
        if not self._trained(signature) or not (self._run or self._loaded):
            return None
        saved = self._progress[signature.name]
        at = saved.position
        if self._goes_on(saved):
            return saved.replay.start if saved.replay else at
        if at.shares:  # a stream without end has no next pass
            if saved.replay and self.training:
                self._warn_once(
                    f"a new epoch may skip or repeat batches of this mix. {DECLARE}", stream=signature.name
                )
            return at
        return Position(at.pass_index + 1, at.ranks, at.orders, at.evens_out)

    def _goes_on(self, saved: Progress) -> bool:
        """Whether an iterator opened now goes on with the saved pass."""
        finished = saved.position.finished and not saved.replay
        if saved.signature.name not in self._resuming:
            return False
        if self._run is None or self._epoch is None:
            # Before an epoch starts, this is checked when training first reads it.
            return not finished and (self._run is None or self._run.kind == "fit")
        if self._epoch == saved.epoch:
            return not finished or self._reading.reenters_epoch
        return saved.spans_epochs and not finished

    def note_read(self, ledger: Ledger) -> None:
        """Record a request for a batch, and refuse it if the saved position has proved to be wrong."""
        if self._run is None or self._epoch is None:
            return
        if self._refusal is not None:
            raise self._refusal
        self._read_lately[ledger] = self._in_step is not None
        if ledger.first_read_at is not None:
            return
        ledger.first_read_at = self._counted
        ledger.leads_epoch = self._epoch_is_new and self._in_step is None
        ledger.is_familiar = self._trained(ledger.signature)
        name = ledger.signature.name
        if name in self._resuming and ledger.is_familiar:
            self._resume(self._run, ledger)
        elif name in self._resuming and not any(
            one.name == name and self._trained(one) for one in self.known
        ):
            raise self._mismatch(ledger.signature)

    def _resume(self, run: Run, ledger: Ledger) -> None:
        """Training opens a stream that has a saved position."""
        name = ledger.signature.name
        saved = self._progress[name]
        ledger.resumes = saved if self._goes_on(saved) else None
        start = self.start_of(ledger.signature) or Position()
        if ledger.handed_out and (start.pass_index, start.row) != (ledger.start.pass_index, ledger.start.row):
            raise refusal(name, "it was read before the epoch began", "Read it only inside the epoch")
        if ledger.resumes and saved.replay:
            if not saved.replay.steps or not (self._epoch == saved.epoch or self._reading.keeps_iterator):
                raise refusal(name, "it is not known how many batches your code had passed on")
            if saved.signature != ledger.signature or saved.replay.ranks != run.world_size:
                reason = "it is found by going through the same batches again"
                raise refusal(name, reason, "Resume with the same batch size, weights and ranks")
        if self._steps_to_drop is None:
            replays = [one.replay for one in self._progress.values() if one.replay and self._goes_on(one)]
            self._steps_to_drop = max((replay.steps for replay in replays), default=0)
            run.data_stands_at(run.iteration - self._steps_to_drop)

    def note_end(self, ledger: Ledger) -> None:
        """A resumed pass may end before the first step does. The next iterator then starts a new one."""
        ledger.exhausted = True
        name = ledger.signature.name
        is_dropping = self._steps_to_drop and ledger.is_familiar and self._in_step is None
        if self._run and ledger.last and (is_dropping or (ledger.resumes and name in self._resuming)):
            self._adopt(self._run, ledger)
            self._progress = self._progress | {name: self._progress[name]._replace(position=ledger.last)}
        if ledger.resumes or (ledger.start.batches and not ledger.handed_out):
            self._resuming.discard(name)

    def _trained(self, signature: Signature) -> bool:
        saved = self._progress.get(signature.name)
        if saved is None:
            return False
        # With another batch size or other weights it is the same stream, unless the saved one is here too.
        is_candidate = saved.signature == signature or saved.signature not in self.known
        return is_candidate and not signature.differences(saved.signature, saved.position.parts)

    def _mismatch(self, signature: Signature) -> StateError:
        saved = self._progress[signature.name]
        reasons = "; ".join(signature.differences(saved.signature, saved.position.parts))
        return refusal(signature.name, reasons, "Read the same data with the same options")
