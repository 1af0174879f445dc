"""`read_history`: the surviving line of each job in some journals."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._loading.discovery import require_extra
from .._values.errors import JournalError
from .lineage import Job, Lineage, journals_in
from .scan import Column, Scan


def read_history(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> list[History]:
    """One `History` for each job in these folders and journals, oldest first."""
    journals = [journal for one in (path, *more) for journal in journals_in(Path(one).expanduser())]
    if not journals:
        raise JournalError(f"there is no .jsonl file in {os.fspath(path)}: give the folder of the journals")
    return [History(job) for job in Lineage(journals).jobs()]


class JobScan:
    """Iterate it for the columns of a job's line. `params` and `tip` are whole afterwards."""

    tip: Scan

    def __init__(self, job: Job) -> None:
        self._job = job
        self.params: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Column]:
        for segment in self._job.line:
            entry = segment.entry
            scan = Scan(segment.open())
            yield from scan
            # An evaluation may add to what the model was trained with, but does not change it.
            self.params |= {n: v for n, v in scan.params.items() if entry.is_fit or n not in self.params}
            if entry is self._job.tip:
                self.tip = scan


class History:
    """A job's surviving line: its newest fit, what led up to that, and the evaluations of those points.

    `status` is the newest fit's, or `running`. `metrics` lists each `(stage, name)` that has a series.
    """

    def __init__(self, job: Job) -> None:
        scan = JobScan(job)
        self._columns: dict[tuple[str, str], list[Column]] = {}
        for column in scan:
            self._columns.setdefault(column.key[:2], []).append(column)
        for columns in self._columns.values():
            columns.sort(key=lambda column: column.key[2] != "batch")  # at one iteration, a batch comes first
        self.job_id = job.id
        self.name = job.name
        self.status = scan.tip.status
        self.params = scan.params
        self.metrics = list(self._columns)

    def series(self, name: str, stage: str = "train") -> list[tuple[int, float]]:
        """One metric's `(iteration, value)` pairs, in order. Empty if it was not logged."""
        points: list[tuple[int, float]] = []
        for column in self._columns.get((stage, name), ()):
            points += zip(column.rows.iteration, column.values, strict=True)
        points.sort(key=operator.itemgetter(0))
        return points

    def to_pandas(self) -> Any:
        """A row for each value: `iteration`, `step`, `epoch`, `time`, `stage`, `name`, `value`."""
        require_extra("pandas", "pandas")
        import numpy
        import pandas

        columns = [column for parts in self._columns.values() for column in parts]
        lengths = [len(column.values) for column in columns]
        table = {
            field: numpy.frombuffer(b"".join(getattr(column.rows, field) for column in columns), kind)
            for field, kind in (("iteration", "q"), ("step", "q"), ("epoch", "q"), ("time", "d"))
        }
        for index, field in enumerate(("stage", "name")):
            table[field] = numpy.array([column.key[index] for column in columns], object).repeat(lengths)
        table["value"] = numpy.frombuffer(b"".join(column.values for column in columns), "d")
        return pandas.DataFrame(table).sort_values(["iteration", "time"], ignore_index=True)

    def __repr__(self) -> str:
        return f"<History {self.job_id} name={self.name!r} status={self.status}>"
