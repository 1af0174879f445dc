"""Compares what a resumed fit logs with what its tracker already has of those iterations."""

from __future__ import annotations

import filecmp
import heapq
import math
import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any

from .._journal.format import Record, SeriesKey, is_batch_loss, points_of, without
from .._journal.lineage import Entry
from ..support import direction_of

LOSS_TOLERANCE = 0.01
# A score this close is equal, even if rounding puts it on the other side of a fourth digit.
_ROUNDING = 1e-6


class Diverged(Exception):
    """The run has left the points that its tracker has."""


class Repeats:
    """Reads the earlier fits in step with the run, so memory holds one iteration of them.

    `charted` tells how far each fit's points are in the tracker. The run starts at iteration `since`.
    """

    def __init__(self, charted: Mapping[Entry, int], since: int, *, by_steps: bool) -> None:
        fits = (_sent_by(fit, since, until, by_steps) for fit, until in charted.items())
        self._earlier = heapq.merge(*fits, key=operator.itemgetter("iteration"))
        self._coming = next(self._earlier, None)
        self._iteration = -1
        self._points: dict[SeriesKey, list[Any]] = {}

    def sift(self, record: Record) -> Record | None:
        """The record less the points that the tracker has. Raises `Diverged` if it contradicts them."""
        if record["iteration"] > self._iteration:
            self._move_to(record["iteration"])
        is_last_word = record.get("status") in ("completed", "stopped") and not record["requeue"]
        if is_last_word and self._coming:
            raise Diverged
        if not self._points:
            return record
        points = points_of(record).items()
        repeated = {
            key for key, value in points if any(_agree(key, value, old) for old in self._points.get(key, ()))
        }
        if record["event"] == "metrics" and any(
            key in self._points and key not in repeated for key, _ in points
        ):
            raise Diverged
        return without(record, repeated)

    def _move_to(self, iteration: int) -> None:
        self._iteration = iteration
        self._points = {}
        while self._coming and self._coming["iteration"] <= iteration:
            if self._coming["iteration"] == iteration:
                for key, value in points_of(self._coming).items():
                    self._points.setdefault(key, []).append(value)
            self._coming = next(self._earlier, None)


def _sent_by(fit: Entry, since: int, until: int, by_steps: bool) -> Iterator[Record]:
    """On an axis of steps, the batches after an interrupted fit's last update were never sent."""
    was_cut = by_steps and fit.last.get("status", "interrupted") == "interrupted"
    updates = -1
    for record in fit.records(since, until):
        if record["event"] == "iteration_end":
            updates = record["step"]
        is_unsent = was_cut and updates == fit.last["step"] and record.get("scope") == "batch"
        if points_of(record) and not is_unsent:
            yield record


def _agree(key: SeriesKey, value: Any, old: Any) -> bool:
    """Only losses and scores tell whether training is the same. Others, such as timings, differ anyway."""
    stage, name, scope = key
    if isinstance(value, str):  # an artifact's path
        return os.path.isfile(value) and os.path.isfile(old) and filecmp.cmp(value, old, shallow=False)
    has_same_digits = f"{value:.3e}" == f"{old:.3e}"
    if is_batch_loss(key):
        return has_same_digits or math.isclose(value, old, rel_tol=LOSS_TOLERANCE)
    is_score = scope == "summary" and stage not in ("train", "system") and direction_of(name)
    return has_same_digits or not is_score or math.isclose(value, old, rel_tol=_ROUNDING)
