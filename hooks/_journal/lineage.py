"""Joins journals into jobs, and finds the line that survives a job's crashes and resumes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .._values.errors import JournalError
from .._values.logging import get_logger
from .format import Record
from .reader import JournalReader
from .scan import NO_LIMIT

log = get_logger("trainhooks")


@dataclasses.dataclass
class Outline:
    """What a journal says beside its numbers."""

    reached: int = 0
    logged: dict[str, int] = dataclasses.field(default_factory=dict)  # each stage's last iteration
    checkpoints: set[int] = dataclasses.field(default_factory=set)
    params: dict[str, Any] | None = None  # the first that it logged


class Entry:
    """One run's journal."""

    def __init__(self, path: str, start: Record) -> None:
        self.path, self.start = path, start
        self.id: str = start["id"]
        self.time: float = start["time"]
        self.iteration: int = start["iteration"]
        self.is_fit: bool = start["kind"] == "fit"

    @functools.cached_property
    def outline(self) -> Outline:
        outline, common = Outline(self.iteration), {}
        # Those who read its numbers will report any damage.
        with contextlib.suppress(JournalError), JournalReader(self.path) as reader:
            for number, raw in enumerate(reader.raw_lines(), 1):
                if raw.startswith((b'{"event":"metrics"', b'{"event":"iteration_end"')) and raw[-1:] == b"\n":
                    common[raw.partition(b'"stage":')[2].partition(b',"scope"')[0]] = raw, number
                elif record := reader.check(raw, number):
                    _add_to(outline, record)
        for raw, number in common.values():
            with contextlib.suppress(JournalError):
                _add_to(outline, reader.decode(raw, number))
        return outline

    @functools.cached_property
    def tracker_job(self) -> str | None:
        return relay_option(self.path, "job", "experiment_key")


def relay_option(journal: str | os.PathLike[str], *names: str) -> str | None:
    """The one-word value that a relay's resume command gives to any of these options."""
    pattern = rf"""(?:-o '?|--)(?:{"|".join(names)})[= ](?:\\")?([\w.:-]+)"""
    with contextlib.suppress(OSError), open(f"{journal}.delivery", "rb") as file:
        if found := re.search(pattern.encode(), file.read(1 << 20)):
            return found[1].decode()
    return None


def _add_to(outline: Outline, record: Record) -> None:
    event, iteration = record["event"], record["iteration"]
    outline.reached = max(outline.reached, iteration)
    if event in ("metrics", "artifact"):
        outline.logged[record["stage"]] = max(outline.logged.get(record["stage"], 0), iteration)
    elif event == "checkpoint":
        outline.checkpoints.add(iteration)
    elif event == "params" and outline.params is None:
        outline.params = record["params"]


class Segment(NamedTuple):
    """A run's share of a line: its events up to iteration `until`."""

    entry: Entry
    until: int = NO_LIMIT


class Job(NamedTuple):
    id: str
    name: str | None
    tip: Entry  # its newest fit, or its newest run if it has no fit
    line: list[Segment]  # each fit, oldest first, and after it the evaluations of its points


class Lineage:
    """The runs in some journals. With `skip_damaged`, a file that is no journal is passed over."""

    def __init__(self, journals: Iterable[str | os.PathLike[str]], *, skip_damaged: bool = False) -> None:
        found = []
        for path in journals:
            with contextlib.suppress(*[JournalError] * skip_damaged), JournalReader(path) as reader:
                if start := reader.read():
                    found.append((start["rank"], -os.fstat(reader.fileno()).st_size, reader.path, start))
                elif not skip_damaged:
                    log.warning("a journal is left out: it holds no whole event", path=reader.path)
        runs: dict[str, Entry] = {}
        # Each plugin has a journal of the same run, and so may each rank. The first rank's longest stands.
        for _, _, path, start in sorted(found, key=lambda one: one[:3]):
            runs.setdefault(start["id"], Entry(path, start))
        self.runs = dict(sorted(runs.items(), key=lambda item: item[1].time))
        self._parents: dict[str, Entry | None] = {}
        self._jobs: dict[str, str] = {}

    def parent_of(self, run: Entry) -> Entry | None:
        if run.id not in self._parents:
            named = run.start["parent_id"]
            self._parents[run.id] = self.runs.get(named) if named else self._likely_parent(run)
        return self._parents[run.id]

    def job_of(self, run: Entry) -> str:
        """The id of the job's first run. A run whose parent had to be found joins that parent's job."""
        if run.id not in self._jobs:
            self._jobs[run.id] = job = run.start["job_id"] or run.id
            first = self.runs.get(job)
            if first and not first.start["parent_id"] and (parent := self.parent_of(first)):
                self._jobs[run.id] = self.job_of(parent)
        return self._jobs[run.id]

    def jobs(self) -> list[Job]:
        members: dict[str, list[Entry]] = {}
        for run in self.runs.values():
            members.setdefault(self.job_of(run), []).append(run)
        jobs = []
        for first_id, runs in members.items():
            fits = [run for run in runs if run.is_fit]
            # Machines' clocks differ, but no fit is newer than its child.
            parents = {self.parent_of(fit) for fit in fits}
            tip = ([fit for fit in fits if fit not in parents] or fits or runs)[-1]
            line = self.line_to(tip, list(self.runs.values())) if fits else [Segment(run) for run in runs]
            if fits and line[0].entry.start["parent_id"]:
                log.warning("a job's line starts late: a parent's journal is missing", of=line[0].entry.path)
            jobs.append(Job(tip.start["job_id"] or first_id, tip.start["name"], tip, line))
        return jobs

    def line_to(self, tip: Entry, others: list[Entry]) -> list[Segment]:
        """The line that ends in `tip`, with those of `others` that evaluate its points."""
        chain: dict[Entry, int] = {}
        run: Entry | None = tip
        until = NO_LIMIT
        while run and run not in chain:
            chain[run], until = until, min(until, run.iteration)
            run = self.parent_of(run)
        evaluations: dict[Entry | None, list[Segment]] = {}
        for other in others:
            if other.is_fit or other in chain or other.start["rank"] != tip.start["rank"]:
                continue
            parent = self.parent_of(other)
            if (
                parent in chain
                and other.iteration <= chain[parent]
                and self.job_of(other) == self.job_of(parent)
            ):
                evaluations.setdefault(parent, []).append(Segment(other))
        return [
            segment
            for fit, until in reversed(chain.items())
            for segment in (Segment(fit, until), *evaluations.get(fit, ()))
        ]

    def _likely_parent(self, run: Entry) -> Entry | None:
        """For a run that goes on from a journal or a checkpoint without ids. In doubt, there is none."""
        if not run.iteration:
            return None
        fits = [
            fit
            for fit in self.runs.values()
            if fit.is_fit
            and fit.time < run.time
            and fit.start["framework"] == run.start["framework"]
            and (not fit.tracker_job or not run.tracker_job or fit.tracker_job == run.tracker_job)
            and fit.iteration < run.iteration <= fit.outline.reached
        ]
        fits = [fit for fit in fits if run.iteration in fit.outline.checkpoints] or fits
        if len({self.job_of(fit) for fit in fits}) > 1:
            fits = [fit for fit in fits if repr(fit.outline.params) == repr(run.outline.params)]
        return fits[-1] if len({self.job_of(fit) for fit in fits}) == 1 else None


def journals_in(path: Path) -> list[Path]:
    """A folder stands for the journals in it."""
    return sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
