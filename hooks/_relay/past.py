"""What a job did before the run that is being delivered, and so where in the tracker that run belongs."""

from __future__ import annotations

import functools
import hashlib
import heapq
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .._journal.delivery import Delivery
from .._journal.format import Record, points_of
from .._journal.lineage import Entry, Lineage, Segment, journals_in, line_to
from .._journal.reader import NO_LIMIT, JournalReader
from .._journal.scan import Scan
from .._values.errors import JournalError
from .._values.logging import get_logger
from .repeats import Diverged, Repeats

_CHARTED = {"params", "metrics", "artifact", "iteration_end", "epoch_start", "epoch_end"}
_LOOK_AHEAD_RECORDS = 1_000

log = get_logger("trainhooks")


class Line(NamedTuple):
    """Where in the tracker a run belongs."""

    key: str  # of the tracker's run: the job, or 32 letters and digits after a fork
    supersedes: str | None = None  # the key to mark, if this run forks
    replaces: tuple[str, ...] = ()  # the ids of the runs whose points to clear, if this one rewrites
    is_behind: bool = False  # for an evaluation: its charts have points beyond it
    is_new: bool = True  # false if an earlier helper has delivered a part of this run
    may_repeat: bool = False  # an earlier helper may have sent more than it recorded
    newer_status: str | None = None  # of a newer run that the tracker has heard of, and that must stand


def runs_of_job(journal: str, delivery: Delivery) -> dict[Entry, Delivery]:
    """The runs that this relay has journals of beside `journal`, for the same job. The oldest is first."""
    with JournalReader(journal) as reader:
        run_id = reader.read_start()["id"]
    deliveries = {journal: delivery}
    for path in journals_in(Path(journal).parent):
        other = Delivery.find(str(path))
        is_same_relay = other and (other.plugin, other.instance) == (delivery.plugin, delivery.instance)
        # A replay into a relay makes a second journal of the same run.
        if other and is_same_relay and other.job in (delivery.job, "") and run_id[:8] not in path.name:
            deliveries.setdefault(str(path), other)
    runs = Lineage(deliveries, skip_damaged=True).runs
    job_id = runs[run_id].job_id
    return {
        run: deliveries[run.path] for run in runs.values() if deliveries[run.path].job or run.job_id == job_id
    }


class Past:
    """Later runs do not change where a run belongs, so a late or a repeated delivery gets the same answers.

    `rewind` stands for runs that recorded none. `rewrites` is for a tracker that can clear its run.
    """

    def __init__(self, journal: str, delivery: Delivery, rewind: str, *, rewrites: bool = False) -> None:
        self.delivery = delivery
        self._default_rewind = rewind
        self._rewrites = rewrites
        self._deliveries = runs_of_job(journal, delivery)
        runs = list(self._deliveries)
        position = [run.path for run in runs].index(journal)
        self.own = runs[position]
        self._earlier = runs[:position]
        self._later = runs[position + 1 :]
        self._is_new = not delivery.lines
        self._may_repeat = delivery.begun
        self._is_followed = False  # a plugin that never asks where the run belongs cannot be moved
        self._repeats: Repeats | None = None
        self._written: set[tuple[str, str]] = set()
        self._looked_until = -1
        self._forks: list[str] = []
        self._charted: dict[Entry, int] = {}  # how far each fit's points are in the tracker's run
        self._is_rewound = False
        for run in self._earlier:
            delivery.charts = self._deliveries[run].charts | delivery.charts
            delivery.old_names |= self._deliveries[run].old_names
        self._trace([run for run in runs[: position + 1] if run.is_fit])

    def keys(self, job: str) -> list[str]:
        """Those of the tracker's runs so far."""
        return [job, *(hashlib.sha256(f"{job} {fork}".encode()).hexdigest()[:32] for fork in self._forks)]

    def line(self, job: str) -> Line:
        self._is_followed = True
        keys = self.keys(job)
        is_starting_over = self._is_new and self._starts_over()
        jobs = {run.job_id for run in self.own.ancestry()}
        replaced = tuple(run.id for run in self._earlier if run.job_id in jobs)
        return Line(
            keys[-1],
            keys[-2] if is_starting_over and not self._rewrites else None,
            replaced if is_starting_over and self._rewrites else (),
            self._rewrites and self._is_behind(),
            self._is_new,
            self._may_repeat,
            self._newer_status(),
        )

    def prepare(self, axis: str) -> bool:
        """After the plugin's start. Returns whether the plugin must hear `surviving_line` first."""
        own = self.own
        if self._starts_over():
            return self._is_new
        if not self._is_rewound:
            earlier = {fit: until for fit, until in self._charted.items() if own.is_fit}
            self._repeats = Repeats(earlier, own.iteration, by_steps=axis == "step")
        elif self._is_new:
            self._warn_of_doubling()
        is_orphan = own.is_fit and own.iteration and not own.parent and own.job_id != own.id
        if is_orphan and self._rewind_of(own) == "auto" and not self._may_repeat:
            log.warning(
                "the job's earlier journals are not here, so points that this run repeats are charted twice",
                folder=str(Path(own.path).parent),
            )
        return False

    def surviving_line(self) -> Iterator[tuple[Entry, Record]]:
        """What led up to the run, by iteration."""
        if not self._reaches_start():
            log.warning("the new run's charts start late: an earlier journal of the job is missing")
        line = [segment for segment in line_to(self.own, self._earlier) if segment.entry is not self.own]
        fits = [segment for segment in line if segment.entry.is_fit]
        evaluations = sorted((one for one in line if one not in fits), key=lambda one: one.entry.iteration)
        return heapq.merge(_records(fits), _records(evaluations), key=lambda pair: pair[1]["iteration"])

    def sift(self, record: Record) -> Record | None:
        """What the tracker lacks of a record. Raises `Diverged` if the delivery must start over."""
        try:
            return self._repeats.sift(record) if self._repeats else record
        except Diverged:
            if self._can_start_over():
                raise
        self._repeats = None
        if not self.delivery.diverged:
            self._warn_of_doubling()
        self.delivery.diverged = True
        return record

    def abandoned_end(self) -> Record:
        """The last record of the fit whose points a run that diverges leaves behind."""
        return [run for run in self._earlier if run.is_fit][-1].last

    def names_ahead(self, iteration: int) -> set[tuple[str, str]]:
        """The stages and names that the run logs from here on, as far as a short look tells."""
        if iteration > self._looked_until:
            for record in itertools.islice(self.own.records(iteration), _LOOK_AHEAD_RECORDS):
                self._written.update(key[:2] for key in points_of(record))
                self._looked_until = record["iteration"]
        return self._written

    def _trace(self, fits: list[Entry]) -> None:
        """Go through the fits as the tracker heard them, to find its forks and the points that it holds."""
        charted: dict[Entry, int] = {}
        for fit in fits:
            if not (fit.iteration or fit.start["parent_id"]):  # from scratch, under a key that was given
                charted = {}
                self._forks = []
            line = fit.ancestry()
            ancestors = list(line.items())[1:]
            # The checkpoint comes from a branch that the tracker's run has left.
            is_off_line = any(
                run.has_points(charted.get(run, run.iteration), until) for run, until in ancestors
            )
            is_rewound = is_off_line or (
                self._rewind_of(fit) != "auto"
                and any(run.has_points(fit.iteration, until) for run, until in charted.items())
            )
            if fit is self.own:
                self._charted = dict(charted)
                self._is_rewound = is_rewound
            if is_rewound or self._deliveries[fit].diverged:
                charted = line
                self._forks += [fit.id] if self._may_fork(fit) else []
            charted[fit] = NO_LIMIT

    def _rewind_of(self, run: Entry) -> str:
        recorded = self._deliveries[run].options.get("rewind", self._default_rewind)
        return "rewrite" if self._rewrites else str(recorded)

    def _may_fork(self, run: Entry) -> bool:
        rewind = self._rewind_of(run)
        return rewind == "fork" or (rewind == "auto" and not self._deliveries[run].job_is_given)

    def _starts_over(self) -> bool:
        return (self._is_rewound or self.delivery.diverged) and self._can_start_over()

    def _can_start_over(self) -> bool:
        can_rewrite = self._rewrites and self._is_whole
        is_movable = self._is_followed or self._rewind_of(self.own) != "auto"
        return is_movable and (can_rewrite or self._may_fork(self.own))

    def _reaches_start(self) -> bool:
        first = list(self.own.ancestry())[-1]
        return not first.iteration or first.start["job_id"] == first.id

    @functools.cached_property
    def _is_whole(self) -> bool:
        """Whether the journals can give back every point that a rewrite would clear."""
        ancestors = list(self.own.ancestry().items())[1:]
        try:
            for run, until in ancestors:
                Scan(JournalReader(run.path, until)).finish()
        except JournalError as error:
            log.warning(f"the charts are not rewritten, since an earlier journal is damaged: {error}")
            return False
        return self._reaches_start() and all(run.last["iteration"] >= until for run, until in ancestors)

    def _is_behind(self) -> bool:
        own = self.own
        if own.start["kind"] == "test":
            return any(run.has_stage("test", own.iteration) for run in self._earlier)
        return not own.is_fit and any(run.has_points(own.iteration) for run in self._earlier)

    def _newer_status(self) -> str | None:
        # An evaluation that ran beside a fit does not have the last word on it.
        newer = [run for run in self._later if run.is_fit or run.time > self.own.last["time"]]
        heard = [run for run in newer if self._deliveries[run].begun]
        return str(heard[-1].last.get("status", "interrupted")) if heard else None

    def _warn_of_doubling(self) -> None:
        if not self._rewrites:
            log.warning(
                "this run goes on from behind the last logged point, so its charts double back: "
                'set rewind="fork" to go on in a new run that holds only the surviving line'
            )


def _records(segments: list[Segment]) -> Iterator[tuple[Entry, Record]]:
    for segment in segments:
        with segment.open() as reader:
            records = reader.skipping_damage()
            yield from ((segment.entry, record) for record in records if record["event"] in _CHARTED)
        if reader.damage:
            log.warning(f"the new run lacks what was damaged: {reader.damage}")
