"""`trainhooks compare`."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from trainhooks._journal.format import SeriesKey, encode_param
from trainhooks._journal.history import JobScan
from trainhooks._journal.lineage import Job
from trainhooks.support import direction_of, suggest

from ._journals import check_patterns, differing_params, is_chosen, jobs_in, journals_argument, metric_option
from ._summary import labels_for, summarize
from ._terminal import echo_table, printable, when


@click.command()
@journals_argument
@metric_option
@click.option(
    "--sort", "order", metavar="COLUMN", help="Sort by a column, or by a metric with the best first."
)
@click.option("--reverse", is_flag=True, help="Turn the order around.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each job.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
def compare(
    journals: list[Path],
    patterns: tuple[str, ...],
    order: str | None,
    reverse: bool,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Print a row for each job: its status, the params that differ, and its last and best metrics.

    JOURNALS are .jsonl files, or folders of them.
    """
    if as_json and as_csv:
        raise click.UsageError("choose --json or --csv, not both")
    rows = list(map(_Row, jobs_in(journals)))
    labels = labels_for(key for row in rows for key in row.series)
    check_patterns(patterns, labels)
    shown = {
        key: label
        for key, label in labels.items()
        if (patterns or key[0] != "system") and is_chosen(key, patterns)
    }
    differing = differing_params([row.params for row in rows])
    metrics = {
        f"{label} {which}": (key, which)
        for key, label in shown.items()
        for which in (("last", "best") if direction_of(key[1]) else ("last",))
    }
    for row in rows:
        row.fill(differing, metrics)
    headings = list(rows[0].cells)

    if order is not None:
        column = next((name for name in (order, f"{order} best", f"{order} last") if name in headings), None)
        if column is None:
            hint = suggest(order, headings[:100])
            raise click.BadParameter(printable(f"there is no column {order!r}. {hint}"), param_hint="--sort")
        highest_first = column in metrics and direction_of(metrics[column][0][1]) == "max"
        rows = _sorted(rows, column, descending=reverse != highest_first)
    elif reverse:
        rows.reverse()

    if as_json:
        click.echo(json.dumps([row.as_json(differing, shown) for row in rows], indent=2))
    elif as_csv:
        _echo_csv([headings, *(row.cells.values() for row in rows)])
    else:
        body = ({**row.cells, "job_id": row.cells["job_id"][:8]}.values() for row in rows)
        echo_table([headings, *(list(map(_brief, cells)) for cells in body)], indent="")


class _Row:
    def __init__(self, job: Job) -> None:
        scan = JobScan(job)
        self.series = summarize(scan, f"job {job.id}")
        self.params = scan.params
        self.facts = {
            "job_id": job.id,
            "name": job.name,
            "status": scan.tip.status,
            "started": when(job.line[0].entry.time),
            "iteration": scan.tip.latest["iteration"],
        }

    def fill(self, params: list[str], metrics: dict[str, tuple[SeriesKey, str]]) -> None:
        """Make a cell for each fact, each of these params, and each metric's last or best value."""
        self.cells: dict[str, Any] = dict(self.facts)
        for name in params:
            self.cells[f"params/{name}" if name in self.facts or name in metrics else name] = self.params.get(
                name
            )
        for heading, (key, which) in metrics.items():
            point = getattr(self.series.get(key), which, None)
            self.cells[heading] = point and point.value

    def as_json(self, params: list[str], metrics: Iterable[SeriesKey]) -> dict[str, Any]:
        return {
            **self.facts,
            "params": encode_param({name: self.params[name] for name in params if name in self.params}),
            "metrics": [self.series[key].as_json() for key in metrics if key in self.series],
        }


def _sorted(rows: list[_Row], column: str, *, descending: bool) -> list[_Row]:
    """Numbers come before text. What is missing or NaN comes last, either way."""

    def value(row: _Row) -> tuple[bool, Any]:
        cell = row.cells[column]
        return (False, cell) if isinstance(cell, int | float) else (True, _text(cell))

    void = [row for row in rows if _text(row.cells[column]) in ("null", "NaN")]
    return sorted((row for row in rows if row not in void), key=value, reverse=descending) + void


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def _brief(cell: Any) -> str:
    return "-" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else _text(cell)


def _echo_csv(rows: Iterable[Iterable[Any]]) -> None:
    def safe(cell: Any) -> str:
        text = "" if cell is None else printable(_text(cell))
        is_number = type(cell) is int or (type(cell) is float and math.isfinite(cell))
        return f"'{text}" if not is_number and text.lstrip().startswith(("=", "+", "-", "@")) else text

    text = io.StringIO()
    # Quoted throughout, since some spreadsheets also split at a semicolon.
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(map(safe, row) for row in rows)
    click.echo(text.getvalue(), nl=False)
