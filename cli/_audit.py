"""The resume audit: whether a resumed run got the same losses as its parent, where it repeated its work."""

from __future__ import annotations

import contextlib
import functools
import math
from bisect import bisect_right
from pathlib import Path
from typing import Any

from trainhooks import JournalError
from trainhooks._journal.format import encode_float
from trainhooks._journal.lineage import Lineage, journals_in
from trainhooks._journal.scan import NO_LIMIT, Scan

# About the rounding of a float32.
TOLERANCE = 1e-6


class Auditor:
    """Looks for parents among the journals that are shown, and those beside them."""

    def __init__(self, journals: list[Path]) -> None:
        self._journals = journals

    @functools.cached_property
    def _lineage(self) -> Lineage:
        beside = [path for folder in {path.parent for path in self._journals} for path in journals_in(folder)]
        return Lineage({*self._journals, *beside}, skip_damaged=True)

    def audit(self, scan: Scan) -> dict[str, Any] | None:
        start = scan.start
        if start["kind"] == "fit" and start["iteration"] and (run := self._lineage.runs.get(start["id"])):
            parent = self._lineage.parent_of(run)
            if parent and max(parent.outline.logged.values(), default=0) > run.iteration:
                with contextlib.suppress(JournalError):  # the parent's damage is for its own summary
                    before = _losses(parent.path, run.iteration, NO_LIMIT)
                    return _compare(
                        parent.id, before, _losses(scan.path, run.iteration, parent.outline.reached)
                    )
        return None


def describe(audit: dict[str, Any]) -> str:
    span = f"iterations {audit['from']:,} to {audit['to']:,} repeat run {audit['parent_id'][:8]}"
    if (first := audit["first_difference"]) is None:
        return f"{span}, and the losses match"
    now, then = (float(first[name]) for name in ("value", "parent_value"))
    where = f"{first['name']} differs from iteration {first['iteration']:,}"
    return f"{span}, and {where}: {now:.8g}, was {then:.8g}"


_Losses = dict[tuple[int, str], float]


def _losses(path: str, after: int, until: int) -> _Losses:
    losses: _Losses = {}
    for (_, name, scope), rows, values in Scan(path, until):
        if scope == "batch" and "loss" in name.lower():
            first = bisect_right(rows.iteration, after)
            losses |= {(i, name): v for i, v in zip(rows.iteration[first:], values[first:], strict=True)}
    return losses


def _compare(parent_id: str, before: _Losses, now: _Losses) -> dict[str, Any] | None:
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
    return {"parent_id": parent_id, "from": shared[0][0], "to": shared[-1][0], "first_difference": first}
