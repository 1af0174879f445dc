"""`trainhooks show`."""

from __future__ import annotations

import json
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click

from trainhooks._journal.format import encode_float, encode_param
from trainhooks._relay.delivery import Delivery

from ._summary import Point, Series, Summary, labels_for
from ._terminal import echo_table, journals_argument, printable


@click.command()
@journals_argument
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each journal.")
def show(journals: list[Path], as_json: bool) -> None:
    """Sum up journals: status, params, metrics and plugin failures.

    JOURNALS are .jsonl files, or folders of them.
    """
    if as_json:
        click.echo(json.dumps([_facts(Summary(path)) for path in journals], indent=2))
        return
    for index, path in enumerate(journals):
        summary = Summary(path)
        click.echo("\n" * bool(index) + click.style(printable(str(path)), bold=True))
        _echo(summary, _facts(summary))


def _facts(summary: Summary) -> dict[str, Any]:
    start, latest, end = summary.start, summary.latest, summary.end or {}
    journal = str(summary.path)
    delivery = Delivery.load(journal) if os.path.exists(Delivery.path_for(journal)) else None
    return {
        "path": journal,
        **{name: start[name] for name in ("id", "kind", "framework", "world_size", "resumed")},
        "status": end.get("status", "interrupted"),
        "ended": bool(end),
        "stop_reason": latest["stop_reason"],
        "error": end.get("error"),
        "started": datetime.fromtimestamp(start["time"], UTC).isoformat(timespec="seconds"),
        "seconds": round(max(latest["time"] - start["time"], 0), 3),
        "iteration": latest["iteration"],
        "epoch": latest["epoch"],
        "checkpoint": summary.checkpoint,
        "params": encode_param(summary.params),
        "metrics": [_metric(series) for series in summary.series.values()],
        "plugins": end.get("plugins", {}),
        "lost": end.get("lost", 0),
        "resume_command": delivery.command if delivery and not delivery.done else None,
    }


def _metric(series: Series) -> dict[str, Any]:
    lowest, highest = series.extremes()
    points = {"last": series.last, "lowest": lowest, "highest": highest}
    chosen = {**points, "best": points.get(series.best or "")}
    return {
        **{name: getattr(series, name) for name in ("stage", "name", "scope", "count", "non_finite")},
        **{
            name: point and {"value": encode_float(point.value), "iteration": point.iteration}
            for name, point in chosen.items()
        },
    }


def _echo(summary: Summary, facts: dict[str, Any]) -> None:
    error = facts["error"]
    traits = [facts["kind"], facts["framework"], f"{facts['world_size']} ranks" * (facts["world_size"] > 1)]
    rows = {
        "status": facts["status"]
        + ("" if facts["ended"] else " (no end is recorded: killed, or still running)"),
        "reason": facts["stop_reason"],
        "error": error and f"{error['type']}: {error['text']}".removesuffix(": "),
        "run": f"{facts['id']} ({', '.join(filter(None, [*traits, 'resumed' * facts['resumed']]))})",
        "started": facts["started"],
        "duration": str(timedelta(seconds=round(facts["seconds"]))),
        "reached": f"iteration {facts['iteration']:,}, epoch {facts['epoch']:,}",
        "checkpoint": facts["checkpoint"],
        "lost": facts["lost"] and f"{facts['lost']:,} events, while the disk was full",
        "undelivered": facts["resume_command"],
    }
    echo_table(row for row in rows.items() if row[1])
    if summary.params:
        _heading("Params")
        echo_table(
            (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            for name, value in summary.params.items()
        )
    if summary.series:
        _heading("Metrics", " (value @ iteration; * is the best)")
        labels = labels_for(list(summary.series))
        header = ["name", "values", "last", "lowest", "highest"]
        echo_table([header, *([labels[key], *_cells(series)] for key, series in summary.series.items())])
    if facts["plugins"]:
        _heading("Plugins")
        table = [["name", "calls", "failures", "seconds", "last error"]]
        for name, stats in facts["plugins"].items():
            counts = [f"{stats['calls']:,}", f"{stats['failures']:,}", f"{stats['seconds']:.3f}"]
            table.append([name, *counts, stats["last_error"] or ""])
        echo_table(table)


def _heading(title: str, note: str = "") -> None:
    click.echo(f"\n{click.style(title, bold=True)}{note}")


def _cells(series: Series) -> list[str]:
    def cell(point: Point | None, is_best: bool = False) -> str:
        return f"{point.value:.6g} @ {point.iteration}{' *' * is_best}" if point else "-"

    lowest, highest = series.extremes()
    count = f"{series.count:,}" + (f" ({series.non_finite:,} not finite)" if series.non_finite else "")
    best = series.best
    return [count, cell(series.last), cell(lowest, best == "lowest"), cell(highest, best == "highest")]
