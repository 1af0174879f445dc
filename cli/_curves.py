"""A metric's points, reduced to what a picture can show."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ._summary import Point

MAX_SPANS = 1_000
# An axis cannot span more than a float can hold.
_LARGEST = 1e150


class Curve(NamedTuple):
    points: list[Point]
    smoothed: list[Point] | None
    first_unfit: int | None  # the iteration of the first value that cannot be drawn


def make_curve(iterations: Sequence[int], values: Sequence[float], smoothing: float = 0.0) -> Curve:
    """`smoothing` is the weight of the past in a moving average. Short curves are left as they are."""
    order = sorted(range(len(values)), key=iterations.__getitem__)
    first_unfit = next((iterations[index] for index in order if not abs(values[index]) < _LARGEST), None)
    order = [index for index in order if abs(values[index]) < _LARGEST]
    iterations = [iterations[index] for index in order]
    values = [values[index] for index in order]
    is_smoothed = smoothing and not is_sparse(values)
    smoothed = _reduce(iterations, list(_moving_average(values, smoothing))) if is_smoothed else None
    return Curve(_reduce(iterations, values), smoothed, first_unfit)


def along(points: list[Point], end: int) -> Callable[[Sequence[int]], Any]:
    """A function that gives a metric's value at any iterations, between those at which it was logged.

    A total, which only rises, starts at 0 and keeps its mean pace up to iteration `end`.
    """
    import numpy

    last = points[-1]
    if last.iteration and all(0 <= one.value <= later.value for one, later in itertools.pairwise(points)):
        start = [Point(0, 0.0)] if points[0].iteration else []
        points = [*start, *points, Point(end + 1, last.value * (end + 1) / last.iteration)]
    known, values = zip(*points, strict=True)
    return lambda iterations: numpy.interp(iterations, known, values, left=math.nan, right=math.nan)


def is_sparse(points: Sequence[object]) -> bool:
    return len(points) <= 50


def _moving_average(values: Iterable[float], weight: float) -> Iterable[float]:
    sums = itertools.accumulate(values, lambda past, value: weight * past + value)
    # Divided by the weights so far, so that the start is not drawn towards zero.
    return (total * (1 - weight) / (1 - weight**count) for count, total in enumerate(sums, 1))


def _reduce(iterations: Sequence[int], values: list[float]) -> list[Point]:
    """The lowest and the highest point of each span, so that no spike is lost, and the last."""
    if not values:
        return []
    size = math.ceil(len(values) / MAX_SPANS)
    kept = {len(values) - 1}
    for start in range(0, len(values), size):
        span = values[start : start + size]
        kept |= {start + span.index(min(span)), start + span.index(max(span))}
    return [Point(iterations[index], values[index]) for index in sorted(kept)]
