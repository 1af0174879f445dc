"""What a job did before the run that a relay's worker delivers."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._journal.lineage import Entry, Lineage, Segment, journals_in, relay_option
from .._journal.reader import JournalReader
from .._journal.replay import Playback

_CHARTED = {"on_params", "on_metrics", "on_artifact", "on_iteration_end", "on_epoch_start", "on_epoch_end"}


class Past:
    """A job up to the start of one journal's run, as the same relay's journals beside it tell.

    Attributes:
        rewound: Whether the run is a fit that does not go on from the job's last logged point.
        forks: The ids of the rewound fits that had `rewind="fork"`, oldest first, this run included.
        runs: The ids of the job's earlier runs.
        is_whole: Whether the journals reach back to the job's start.
        stages_ahead: The stages that the job has logged beyond the point where the run starts.
    """

    def __init__(self, journal: str | None) -> None:
        self.journal = journal
        self.rewound = self.is_whole = False
        self.forks: list[str] = []
        self.runs: list[str] = []
        self.stages_ahead: set[str] = set()
        self._line: list[Segment] = []
        if journal is None:
            return
        with JournalReader(journal) as reader:
            start = reader.read()
        if start and (start["iteration"] or start["parent_id"]):
            relay = _relay_of(journal)
            beside = [other for other in journals_in(Path(journal).parent) if _relay_of(other) == relay]
            lineage = Lineage(beside, skip_damaged=True)
            if own := lineage.runs.get(start["id"]):
                self._trace(lineage, own)

    def events(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """The surviving line as hooks and their arguments, by iteration. Each `run` is the earlier one."""
        fits = (event for segment in self._line if segment.entry.is_fit for event in _events_of(segment))
        evaluations = sorted((s for s in self._line if not s.entry.is_fit), key=lambda s: s.entry.iteration)
        others = (event for segment in evaluations for event in _events_of(segment))
        return heapq.merge(fits, others, key=lambda event: event[1][0].iteration)

    def _trace(self, lineage: Lineage, own: Entry) -> None:
        # Later runs do not count, so that a late or a repeated delivery gets the same answers.
        job = lineage.job_of(own)
        runs = [run for run in lineage.runs.values() if run.time <= own.time and lineage.job_of(run) == job]
        self.runs = [run.id for run in runs if run is not own]
        charted: dict[str, int] = {}
        for fit in (run for run in runs if run.is_fit):
            line = lineage.line_to(fit, [])
            rewound = bool(charted) and charted != _points(line[:-1])
            if rewound and relay_option(fit.path, "rewind") == "fork":
                self.forks.append(fit.id)
            if fit is own:
                self.rewound = rewound
            else:
                charted = _points(line)
        line = lineage.line_to(own, runs)
        self._line = [segment for segment in line if segment.entry is not own]
        first = line[0].entry
        self.is_whole = not first.iteration or first.start["job_id"] == first.id
        if not own.is_fit:
            stages = (item for run in runs if run is not own for item in run.outline.logged.items())
            self.stages_ahead = {stage for stage, iteration in stages if iteration > own.iteration}


def _relay_of(journal: str | Path) -> tuple[str | None, ...]:
    return relay_option(journal, "job", "experiment_key"), relay_option(journal, "plugin")


def _points(line: list[Segment]) -> dict[str, int]:
    """How far each run's points go on a line."""
    logged = ((entry, until) for entry, until in line if entry.outline.logged)
    return {entry.id: min(until, max(entry.outline.logged.values())) for entry, until in logged}


def _events_of(segment: Segment) -> Iterator[tuple[str, tuple[Any, ...]]]:
    with JournalReader(segment.entry.path) as reader:
        playback = Playback(reader.read() or segment.entry.start)
        for record in reader:
            if record["iteration"] > segment.until:
                break
            hook, arguments = playback.enter(record)
            if hook in _CHARTED and not record["for"]:
                yield hook, arguments
