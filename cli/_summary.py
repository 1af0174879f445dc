"""Boils columns down, in constant memory for each metric, to what `show` and `compare` tell."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from trainhooks import JournalError
from trainhooks._journal.format import SeriesKey, encode_float
from trainhooks._journal.scan import Column
from trainhooks.support import direction_of

MAX_SERIES = 100_000


class Point(NamedTuple):
    iteration: int
    value: float


class Series:
    """One metric."""

    def __init__(self, stage: str, name: str, scope: str) -> None:
        self.stage = stage
        self.name = name
        self.scope = scope
        self.count = 0
        self.non_finite = 0
        self.last = Point(0, math.nan)
        self.lowest: Point | None = None
        self.highest: Point | None = None

    def extend(self, iterations: Sequence[int], values: list[float]) -> None:
        self.count += len(values)
        if iterations[-1] >= self.last.iteration:  # an older checkpoint may be evaluated later
            self.last = Point(iterations[-1], values[-1])
        finite = values if math.isfinite(sum(values)) else list(filter(math.isfinite, values))
        self.non_finite += len(values) - len(finite)
        if finite:
            low, high = min(finite), max(finite)
            if self.lowest is None or low < self.lowest.value:
                self.lowest = Point(iterations[values.index(low)], low)
            if self.highest is None or high > self.highest.value:
                self.highest = Point(iterations[values.index(high)], high)

    @property
    def best(self) -> Point | None:
        return {"min": self.lowest, "max": self.highest, None: None}[direction_of(self.name)]

    def as_json(self) -> dict[str, Any]:
        points = {name: getattr(self, name) for name in ("last", "lowest", "highest", "best")}
        return {
            **{name: getattr(self, name) for name in ("stage", "name", "scope", "count", "non_finite")},
            **{
                name: point and {"value": encode_float(point.value), "iteration": point.iteration}
                for name, point in points.items()
            },
        }


def summarize(columns: Iterable[Column], source: str) -> dict[SeriesKey, Series]:
    series: dict[SeriesKey, Series] = {}
    for key, rows, values in columns:
        if key not in series:
            if len(series) == MAX_SERIES:
                raise JournalError(
                    f"{source} has more than {MAX_SERIES:,} metrics, the limit of this command: "
                    f"read it with pandas or trainhooks.replay"
                )
            series[key] = Series(*key)
        series[key].extend(rows.iteration, values.tolist())
    return series


def labels_for(keys: Iterable[SeriesKey]) -> dict[SeriesKey, str]:
    """`stage/name`, and the scope too where a metric comes in both."""
    listed = list(dict.fromkeys(keys))
    uses = Counter(key[:2] for key in listed)
    return {key: f"{key[0]}/{key[1]}" + (f" ({key[2]})" if uses[key[:2]] > 1 else "") for key in listed}
