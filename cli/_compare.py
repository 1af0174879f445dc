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

from trainhooks._journal.format import encode_param
from trainhooks._journal.history import JobScan
from trainhooks._journal.lineage import Job, Lineage
from trainhooks._values.errors import suggest

from ._summary import labels_for, summarize
from ._terminal import (
    check_patterns,
    echo_table,
    is_chosen,
    journals_argument,
    metric_option,
    printable,
    when,
)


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
    rows = [_Row(job) for job in Lineage(journals).jobs()]
    if not rows:
        raise click.ClickException("there are no runs in these journals")
    labels = labels_for(key for row in rows for key in row.series)
    check_patterns(patterns, labels)
    shown = {
        key: label
        for key, label in labels.items()
        if (patterns or key[0] != "system") and is_chosen(key, patterns)
    }
    names = dict.fromkeys(name for row in rows for name in row.params)
    differing = [name for name in names if len({repr(row.params.get(name, ...)) for row in rows}) > 1]

    directions = {key: series.direction for row in rows for key, series in row.series.items()}
    columns: dict[str, list[Any]] = {name: [row.facts[name] for row in rows] for name in rows[0].facts}
    highest_first = set()
    for key, label in shown.items():
        for which in ("last", "best") if directions[key] else ("last",):
            points = (getattr(row.series.get(key), which, None) for row in rows)
            columns[f"{label} {which}"] = [point and point.value for point in points]
            if directions[key] == "highest":
                highest_first.add(f"{label} {which}")
    params = {f"params/{n}" if n in columns else n: [row.params.get(n) for row in rows] for n in differing}
    columns = {**{name: columns[name] for name in rows[0].facts}, **params, **columns}

    places = list(range(len(rows)))
    if order is None:
        places.sort(reverse=reverse)
    else:
        column = next((name for name in (order, f"{order} best", f"{order} last") if name in columns), None)
        if column is None:
            hint = suggest(order, list(columns)[:100])
            raise click.BadParameter(printable(f"there is no column {order!r}. {hint}"), param_hint="--sort")
        places = _sorted(columns[column], descending=reverse != (column in highest_first))

    if as_json:
        listed = [
            {
                **row.facts,
                "params": encode_param({name: row.params[name] for name in differing if name in row.params}),
                "metrics": [row.series[key].as_json() for key in shown if key in row.series],
            }
            for row in (rows[place] for place in places)
        ]
        click.echo(json.dumps(listed, indent=2))
    elif as_csv:
        _echo_csv([list(columns), *([cells[place] for cells in columns.values()] for place in places)])
    else:
        columns["job_id"] = [job_id[:8] for job_id in columns["job_id"]]
        body = ([_brief(cells[place]) for cells in columns.values()] for place in places)
        echo_table([list(columns), *body], indent="")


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


def _sorted(cells: list[Any], *, descending: bool) -> list[int]:
    """The rows' places, with numbers before text. What is missing or NaN comes last, either way."""

    def key(place: int) -> tuple[bool, Any]:
        cell = cells[place]
        return (False, cell) if isinstance(cell, int | float) else (True, _text(cell))

    void = [cell is None or (isinstance(cell, float) and math.isnan(cell)) for cell in cells]
    places = range(len(cells))
    return [
        *sorted((p for p in places if not void[p]), key=key, reverse=descending),
        *(p for p in places if void[p]),
    ]


def _text(cell: Any) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def _brief(cell: Any) -> str:
    return "-" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else _text(cell)


def _echo_csv(rows: Iterable[list[Any]]) -> None:
    def safe(cell: Any) -> str:
        text = "" if cell is None else printable(_text(cell))
        is_number = type(cell) is int or (type(cell) is float and math.isfinite(cell))
        return f"'{text}" if not is_number and text.lstrip().startswith(("=", "+", "-", "@")) else text

    text = io.StringIO()
    # Quoted throughout, since some spreadsheets also split at a semicolon.
    csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL).writerows(map(safe, row) for row in rows)
    click.echo(text.getvalue(), nl=False)
