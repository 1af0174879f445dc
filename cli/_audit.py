"""The resume audit: whether a resumed run got the same losses as its parent, where it repeated its work."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainhooks._journal.format import encode_float, is_batch_loss, points_of
from trainhooks._journal.lineage import Entry, Lineage, journals_in
from trainhooks._journal.scan import Scan

# About the rounding of a float32.
TOLERANCE = 1e-6


def lineage_around(journals: list[Path]) -> Lineage:
    """A parent is looked for among the journals that are shown, and those beside them."""
    beside = [path for folder in {path.parent for path in journals} for path in journals_in(folder)]
    return Lineage({*journals, *beside}, skip_damaged=True)


def audit(scan: Scan, lineage: Callable[[], Lineage]) -> dict[str, Any] | None:
    is_resume = scan.start["kind"] == "fit" and scan.start["iteration"]
    run = lineage().runs.get(scan.start["id"]) if is_resume else None
    if not run or not run.parent:
        return None
    until = min(run.parent.last["iteration"], scan.latest["iteration"])
    before = _losses(run.parent, run.iteration, until)
    now = _losses(run, run.iteration, until)
    shared = sorted(before.keys() & now.keys())
    if not shared:
        return None
    differences = (
        {
            "name": key[1],
            "iteration": key[0],
            "value": encode_float(now[key]),
            "parent_value": encode_float(before[key]),
        }
        for key in shared
        if not (math.isclose(now[key], before[key], rel_tol=TOLERANCE) or repr(now[key]) == repr(before[key]))
    )
    first = next(differences, None)
    return {"parent_id": run.parent.id, "from": shared[0][0], "to": shared[-1][0], "first_difference": first}


def describe(audit: dict[str, Any]) -> str:
    span = f"iterations {audit['from']:,} to {audit['to']:,} repeat run {audit['parent_id'][:8]}"
    if (first := audit["first_difference"]) is None:
        return f"{span}, and the losses match"
    now, then = (float(first[name]) for name in ("value", "parent_value"))
    where = f"{first['name']} differs from iteration {first['iteration']:,}"
    return f"{span}, and {where}: {now:.8g}, was {then:.8g}"


def _losses(run: Entry, after: int, until: int) -> dict[tuple[int, str], float]:
    return {
        (record["iteration"], series[1]): value
        for record in run.records(after + 1, until)
        for series, value in points_of(record).items()
        if is_batch_loss(series)
    }
