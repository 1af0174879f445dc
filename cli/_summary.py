"""Boils a journal down, in constant memory for each metric, to what `show` and `plot` need."""

from __future__ import annotations

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trainhooks import JournalError
from trainhooks._journal.format import Record
from trainhooks._journal.reader import JournalReader

MAX_SERIES = 10_000
_MAX_SPANS = 1_000
_LOWER = {"loss", "error", "err", "perplexity", "ppl", "mse", "mae", "rmse", "nll", "wer", "cer", "fid"}
_HIGHER = {"acc", "accuracy", "auc", "auroc", "precision", "recall", "dice", "iou", "miou", "map", "bleu"}
_HIGHER |= {"f1", "r2", "psnr", "ssim", "rouge", "reward"}


class Point(NamedTuple):
    iteration: int
    value: float


class Series:
    """One metric. Its curve keeps the lowest and highest point of each span, so that no spike is lost."""

    def __init__(self, stage: str, name: str, scope: str) -> None:
        self.stage, self.name, self.scope = stage, name, scope
        self.count = self.non_finite = 0
        self.last = Point(0, math.nan)
        self.first_non_finite: int | None = None
        self._spans: list[tuple[Point, Point]] = []
        self._span_size, self._room = 1, 0

    def add(self, iteration: int, value: float) -> None:
        self.count += 1
        self.last = point = Point(iteration, value)
        if not math.isfinite(value):
            self.non_finite += 1
            if self.first_non_finite is None:
                self.first_non_finite = iteration
        elif self._room:
            self._room -= 1
            low, high = self._spans[-1]
            if value < low.value:
                self._spans[-1] = point, high
            elif value > high.value:
                self._spans[-1] = low, point
        else:
            if len(self._spans) == _MAX_SPANS:
                pairs = zip(self._spans[::2], self._spans[1::2], strict=True)
                self._spans = [_extremes([*first, *second]) for first, second in pairs]
                self._span_size *= 2
            self._spans.append((point, point))
            self._room = self._span_size - 1

    def curve(self) -> list[Point]:
        """Finite points, in order."""
        points = [point for span in self._spans for point in sorted(set(span))]
        return (
            [*points, self.last]
            if math.isfinite(self.last.value) and self.last not in points[-2:]
            else points
        )

    def extremes(self) -> tuple[Point, Point] | tuple[None, None]:
        return _extremes([point for span in self._spans for point in span]) if self._spans else (None, None)

    @property
    def best(self) -> Literal["lowest", "highest"] | None:
        """Which extreme is the good one, if the name tells."""
        words = set(re.split(r"[^a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", self.name).lower()))
        words |= {word.rstrip("0123456789") for word in words}
        return "lowest" if words & _LOWER else "highest" if words & _HIGHER else None


def _extremes(points: list[Point]) -> tuple[Point, Point]:
    return min(points, key=lambda point: point.value), max(points, key=lambda point: point.value)


SeriesKey = tuple[str, str, str]


def labels_for(keys: list[SeriesKey]) -> dict[SeriesKey, str]:
    """`stage/name`, and the scope too where a metric comes in both."""
    uses = Counter(key[:2] for key in keys)
    return {key: f"{key[0]}/{key[1]}" + (f" ({key[2]})" if uses[key[:2]] > 1 else "") for key in keys}


class Summary:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.params: dict[str, Any] = {}
        self.series: dict[SeriesKey, Series] = {}
        self.checkpoint: str | None = None
        with JournalReader(path) as reader:
            start = reader.read()
            if start is None:
                raise JournalError(f"{path} holds no whole event: its run ended before it began")
            self.start = self.latest = start
            for self.latest in reader:
                self._add(self.latest)
        self.end = self.latest if self.latest["event"] == "run_end" else None

    def _add(self, record: Record) -> None:
        if record["event"] == "metrics":
            stage, scope, iteration = record["stage"], record["scope"], record["iteration"]
            for name, value in record["metrics"].items():
                series = self.series.get(key := (stage, name, scope))
                if series is None:
                    if len(self.series) == MAX_SERIES:
                        raise JournalError(
                            f"{self.path} has more than {MAX_SERIES:,} metrics, the limit of this command: "
                            f"read it with pandas or trainhooks.replay"
                        )
                    series = self.series[key] = Series(*key)
                series.add(iteration, value)
        elif record["event"] == "params":
            self.params.update(record["params"])
        elif record["event"] == "checkpoint":
            self.checkpoint = record["path"]
