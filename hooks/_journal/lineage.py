"""Joins journals into jobs, and finds the line that survives a job's crashes and resumes."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._values.errors import JournalError
from .._values.logging import get_logger
from .delivery import Delivery
from .format import Record, SeriesKey, points_of
from .reader import NO_LIMIT, JournalReader

log = get_logger("trainhooks")


class Entry:
    """One run's journal. A `Lineage` sets its `parent`."""

    def __init__(self, path: str, start: Record) -> None:
        self.path = path
        self.start = start
        self.id: str = start["id"]
        self.job_id: str = start["job_id"]
        self.time: float = start["time"]
        self.iteration: int = start["iteration"]
        self.is_fit: bool = start["kind"] == "fit"
        self.parent: Entry | None = None

    @functools.cached_property
    def last(self) -> Record:
        return next(iter(collections.deque(self._from_near(NO_LIMIT), maxlen=1)), self.start)

    def records(self, since: int = 0, until: int = NO_LIMIT) -> Iterator[Record]:
        """Those of these iterations, both included. Whoever reads the journal whole reports its damage."""
        return (record for record in self._from_near(since, until) if record["iteration"] >= since)

    def has_points(self, after: int, until: int = NO_LIMIT) -> bool:
        return after < min(until, self.last["iteration"]) and any(
            map(points_of, self.records(after + 1, until))
        )

    def has_stage(self, stage: str, after: int) -> bool:
        """Whether it logs at this stage after that iteration. Only lines that name the stage are decoded."""
        with contextlib.suppress(JournalError), JournalReader(self.path) as reader:
            reader.read_start()
            reader.jump_to(after)
            records = (reader.check(raw, 0) for raw in reader.raw_lines() if f'"{stage}"'.encode() in raw)
            return any(one and one.get("stage") == stage and one["iteration"] > after for one in records)
        return False

    def ancestry(self) -> dict[Entry, int]:
        """This run and then its ancestors, each with the last iteration that leads here."""
        chain: dict[Entry, int] = {}
        run: Entry | None = self
        until = NO_LIMIT
        while run and run not in chain:
            chain[run] = until
            until = min(until, run.iteration)
            run = run.parent
        return chain

    def _from_near(self, iteration: int, until: int = NO_LIMIT) -> Iterator[Record]:
        with contextlib.suppress(JournalError), JournalReader(self.path, until) as reader:
            reader.read_start()
            reader.jump_to(iteration)
            yield from reader.skipping_damage()


class Segment(NamedTuple):
    """A run's share of a line: its events up to iteration `until`, less what a resume logged there again."""

    entry: Entry
    until: int = NO_LIMIT
    repeated: frozenset[SeriesKey] = frozenset()

    def open(self) -> JournalReader:
        return JournalReader(self.entry.path, self.until, self.repeated)


class Job(NamedTuple):
    id: str
    name: str | None
    tip: Entry  # its newest fit, or its newest run if it has no fit
    line: list[Segment]  # each fit, oldest first, and after it the evaluations of its points


class Lineage:
    """The runs in some journals, oldest first. With `skip_damaged`, a file that is no journal is left out."""

    def __init__(self, journals: Iterable[str | os.PathLike[str]], *, skip_damaged: bool = False) -> None:
        found = []
        for path in journals:
            with contextlib.suppress(*[JournalError] * skip_damaged), JournalReader(path) as reader:
                if start := reader.read():
                    found.append(Entry(reader.path, start))
                elif not skip_damaged:
                    log.warning("a journal is left out: it holds no whole event", path=reader.path)
        by_id: dict[str, Entry] = {}
        # Each plugin has a journal of the same run, and so may each rank. The first rank's longest stands.
        for run in sorted(found, key=lambda run: (run.start["rank"], -os.path.getsize(run.path), run.path)):
            by_id.setdefault(run.id, run)
        for run in by_id.values():
            run.parent = by_id.get(run.start["parent_id"])
        _upgrade(sorted(by_id.values(), key=lambda run: run.time))
        self.runs = {run.id: run for run in sorted(by_id.values(), key=_age)}

    def jobs(self) -> list[Job]:
        members: dict[str, list[Entry]] = {}
        for run in self.runs.values():
            members.setdefault(run.job_id, []).append(run)
        jobs = []
        for runs in members.values():
            tip = ([run for run in runs if run.is_fit] or runs)[-1]
            line = line_to(tip, self.runs.values()) if tip.is_fit else [Segment(run) for run in runs]
            if tip.is_fit and line[0].entry.start["parent_id"]:
                log.warning("a job's line starts late: a parent's journal is missing", of=line[0].entry.path)
            jobs.append(Job(tip.job_id, tip.start["name"], tip, line))
        return jobs


def line_to(tip: Entry, others: Iterable[Entry]) -> list[Segment]:
    """The line that ends in `tip`, with those of `others` that evaluate its points."""
    evaluations = [run for run in others if not run.is_fit and run.start["rank"] == tip.start["rank"]]
    line: list[Segment] = []
    # By iteration: what the later fits logged before their first batch, such as a validation done again.
    openings: dict[int, frozenset[SeriesKey]] = collections.defaultdict(frozenset)
    for fit, until in tip.ancestry().items():
        own = [run for run in evaluations if run.parent is fit and run.job_id == fit.job_id]
        line[:0] = (
            Segment(fit, until, openings[until]),
            *(Segment(run) for run in own if run.iteration <= until),
        )
        openings[fit.iteration] = openings[fit.iteration].union(
            *map(points_of, fit.records(0, fit.iteration))
        )
    return line


def journals_in(path: Path) -> list[Path]:
    """A folder stands for the journals in it."""
    return sorted(path.glob("*.jsonl")) if path.is_dir() else [path]


def _age(run: Entry) -> tuple[float, int]:
    """Machines' clocks differ, but no run is older than its parent."""
    ancestry = run.ancestry()
    return max(ancestor.time for ancestor in ancestry), len(ancestry)


def _upgrade(runs: list[Entry]) -> None:
    """Journals of version 1, and runs that go on from a checkpoint of that time, name no parent: find it."""
    joined: dict[str, str] = {}
    for index, run in enumerate(runs):
        if run.iteration and not run.start["parent_id"]:
            run.parent = _likely_parent(run, runs[:index])
            joined[run.job_id] = (run.parent or run).job_id
        run.job_id = joined.get(run.job_id, run.job_id)


def _likely_parent(run: Entry, earlier: list[Entry]) -> Entry | None:
    """In doubt, there is none."""
    fits = [
        fit
        for fit in earlier
        if fit.is_fit
        and fit.start["framework"] == run.start["framework"]
        and fit.iteration < run.iteration <= fit.last["iteration"]
        and len({_tracker_job(fit), _tracker_job(run)} - {""}) < 2
    ]
    fits = [fit for fit in fits if _first("checkpoint", fit.records(run.iteration, run.iteration))] or fits
    if len({fit.job_id for fit in fits}) > 1:
        fits = [fit for fit in fits if _first_params(fit) == _first_params(run)]
    return fits[-1] if len({fit.job_id for fit in fits}) == 1 else None


def _tracker_job(run: Entry) -> str:
    delivery = Delivery.find(run.path)
    return delivery.job if delivery else ""


def _first(event: str, records: Iterable[Record]) -> dict[str, Any]:
    return next((record for record in records if record["event"] == event), {})


def _first_params(run: Entry) -> str:
    return repr(_first("params", run.records(0, run.iteration + 1)).get("params"))
