"""`read_past`: what a job did before the run that a relay's worker delivers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._journal.lineage import Lineage, Segment, journals_in, tracker_job_of
from .._journal.reader import JournalReader
from .._journal.replay import Playback
from .._runtime.run import Run
from ..specs import EVENTS

# The worker enters its run here.
journal_of: weakref.WeakKeyDictionary[Run, str] = weakref.WeakKeyDictionary()


def read_past(run: Run) -> Past:
    """In a relay's helper, the past of `run`, from the journals beside its own. Elsewhere it is empty."""
    past = Past()
    if run not in journal_of or not (run.iteration or run.parent_id):
        return past
    journal = journal_of[run]
    beside = journals_in(Path(journal).parent)
    with JournalReader(journal) as reader:
        start = reader.read()
    if start and start["process"] is None:  # a replay: the originals may lie here too, as another job's
        job = tracker_job_of(journal)
        beside = [other for other in beside if tracker_job_of(other) == job]
    lineage = Lineage(beside, skip_damaged=True)
    if (own := lineage.runs.get(run.id)) is None:
        return past
    # Later runs do not count, so that a late or a repeated delivery gets the same answers.
    runs = [other for other in lineage.runs.values() if other.time <= own.time]
    held: dict[str, int] = {}
    for fit in (other for other in runs if other.is_fit and lineage.job_of(other) == lineage.job_of(own)):
        line = lineage.line_to(fit, [])
        past.rewound = bool(held) and held != _points(line[:-1])
        if past.rewound:
            past.forks.append(fit.id)
        held = _points(line)
    past.rewound &= own.is_fit
    past._line = [segment for segment in lineage.line_to(own, runs) if segment.entry is not own]
    return past


def _points(line: list[Segment]) -> dict[str, int]:
    """How far each run's points go on a line."""
    return {
        entry.id: min(until, entry.outline.last_logged)
        for entry, until in line
        if entry.outline.last_logged >= 0
    }


class Past:
    """A job's surviving line, up to the point that a run goes on from.

    Attributes:
        rewound: Whether this run is a fit that does not go on from the job's last logged point.
        forks: The ids of the job's fits that were rewound, oldest first, this one included.
    """

    def __init__(self) -> None:
        self.rewound = False
        self.forks: list[str] = []
        self._line: list[Segment] = []

    def events(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each `on_params`, `on_metrics` and `on_artifact` on the line, with its arguments by name.

        The `run` among them is the earlier one, as it stood at that event.
        """
        for entry, until in self._line:
            with JournalReader(entry.path) as reader:
                playback = Playback(reader.read() or entry.start)
                for record in reader:
                    if record["iteration"] > until:
                        break
                    hook, arguments = playback.enter(record)
                    if hook in ("on_params", "on_metrics", "on_artifact") and not record["for"]:
                        yield hook, dict(zip(EVENTS[record["event"]].arguments, arguments, strict=True))
