"""`trainhooks show`."""

from __future__ import annotations

import functools
import json
import time
from pathlib import Path
from typing import Any

import click

from trainhooks._journal.delivery import Delivery
from trainhooks._journal.format import SeriesKey, encode_param
from trainhooks._journal.reader import JournalReader
from trainhooks._journal.scan import Scan
from trainhooks.support import direction_of, duration

from . import _audit
from ._journals import journals_argument
from ._summary import Point, Series, labels_for, summarize
from ._terminal import echo_table, printable, when


@click.command()
@journals_argument
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each journal.")
def show(journals: list[Path], as_json: bool) -> None:
    """Sum up journals: status, params, metrics and plugin failures.

    JOURNALS are .jsonl files, or folders of them.
    """
    lineage = functools.cache(functools.partial(_audit.lineage_around, journals))
    listed = []
    for index, path in enumerate(journals):
        scan = Scan(JournalReader(path))
        series = summarize(scan, scan.path)
        facts = {**_facts(scan), "audit": _audit.audit(scan, lineage)}
        if as_json:
            listed.append({**facts, "metrics": [one.as_json() for one in series.values()]})
        else:
            click.echo("\n" * bool(index) + click.style(printable(str(path)), bold=True))
            _echo(facts, scan.params, series)
    if as_json:
        click.echo(json.dumps(listed, indent=2))


def _facts(scan: Scan) -> dict[str, Any]:
    start, latest = scan.start, scan.latest
    end = scan.end or {}
    delivery = Delivery.find(scan.path)
    seconds = max(latest["time"] - start["time"], 0)
    done = latest["iteration"] - start["iteration"]
    left = None
    if scan.status == "running" and scan.total_iterations and done > 0:
        left = round(max(scan.total_iterations - latest["iteration"], 0) * seconds / done, 3)
    return {
        "path": scan.path,
        **{name: start[name] for name in ("id", "kind", "framework", "world_size", "resumed", "name")},
        "job_id": start["job_id"],
        "parent_id": start["parent_id"],
        "status": scan.status,
        "ended": bool(end),
        "host": start["process"] and start["process"]["host"],
        "alive": None if end else scan.alive,
        "stop_reason": latest["stop_reason"],
        "error": end.get("error"),
        "started": when(start["time"]),
        "seconds": round(seconds, 3),
        "last_event_age": round(max(time.time() - latest["time"], 0), 3),
        "seconds_left": left,
        "iteration": latest["iteration"],
        "epoch": latest["epoch"],
        "step": latest["step"],
        "total_iterations": scan.total_iterations,
        "checkpoint": scan.checkpoint,
        "artifacts": scan.artifacts,
        "params": encode_param(scan.params),
        "plugins": end.get("plugins", {}),
        "lost": scan.lost,
        "resume_command": delivery.command if delivery and not delivery.done else None,
    }


def _status(facts: dict[str, Any]) -> str:
    status: str = facts["status"]
    if facts["ended"] or (facts["alive"] and not facts["lost"]):
        return status
    if facts["lost"]:
        return f"{status} (the run ended on a full disk, so its end is not recorded)"
    if facts["alive"] is False:
        return f"{status} (killed: its process is gone, and no end is recorded)"
    if facts["host"] is None:
        return f"{status} (no end is recorded: killed, or still running)"
    guess = "going by its last event" if status == "running" else "killed, or silent for long"
    return f"{status} ({guess}; its process on {facts['host']} cannot be seen from here)"


def _echo(facts: dict[str, Any], params: dict[str, Any], series: dict[SeriesKey, Series]) -> None:
    error, total, left = facts["error"], facts["total_iterations"], facts["seconds_left"]
    of_total = f" of {total:,}" if total else ""
    traits = [facts["kind"], facts["framework"], f"{facts['world_size']} ranks" * (facts["world_size"] > 1)]
    rows = {
        "name": facts["name"],
        "status": _status(facts),
        "reason": facts["stop_reason"],
        "error": error and f"{error['type']}: {error['text']}".removesuffix(": "),
        "run": f"{facts['id']} ({', '.join(filter(None, [*traits, 'resumed' * facts['resumed']]))})",
        "job": facts["job_id"] != facts["id"] and facts["job_id"],
        "parent": facts["parent_id"],
        "audit": facts["audit"] and _audit.describe(facts["audit"]),
        "started": facts["started"],
        "duration": duration(facts["seconds"]),
        "last event": not facts["ended"] and f"{duration(facts['last_event_age'])} ago",
        "time left": left is not None and f"about {duration(left)}",
        "reached": f"iteration {facts['iteration']:,}{of_total}, epoch {facts['epoch']:,}",
        "checkpoint": facts["checkpoint"],
        "artifacts": facts["artifacts"] and f"{facts['artifacts']:,}",
        "lost": facts["lost"] and f"{facts['lost']:,} events, while the disk was full",
        "undelivered": not facts["alive"] and facts["resume_command"],
    }
    echo_table(row for row in rows.items() if row[1])
    if params:
        _heading("Params")
        echo_table(
            (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            for name, value in params.items()
        )
    if series:
        _heading("Metrics", " (value @ iteration; * is the best)")
        header = ["name", "values", "last", "lowest", "highest"]
        echo_table([header, *([label, *_cells(series[key])] for key, label in labels_for(series).items())])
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

    count = f"{series.count:,}" + (f" ({series.non_finite:,} not finite)" if series.non_finite else "")
    best = direction_of(series.name)
    return [
        count,
        cell(series.last),
        cell(series.lowest, best == "min"),
        cell(series.highest, best == "max"),
    ]
