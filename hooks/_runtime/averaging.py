"""Averages a batch's metrics over the ranks."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from .._values.logging import WarnOnce, get_logger
from .._values.metrics import ReadOnly
from .ranks import add_up

MAX_METRICS = 253

log = get_logger("trainhooks")


class Averager:
    def __init__(self) -> None:
        self._warn_once = WarnOnce(log)

    def __call__(self, metrics: Mapping[str, float]) -> Mapping[str, float]:
        names = sorted(metrics)
        # Always as many numbers, so that ranks with other names meet all the same, and find that out.
        mark = zlib.crc32(ascii(names).encode()) & 0xFFFF
        values = [metrics[name] for name in names[:MAX_METRICS]]
        ranks, marks, squares, *sums = add_up([1, mark, mark**2, *values, *[0] * (MAX_METRICS - len(values))])
        if int(marks) ** 2 == int(ranks) * int(squares) and len(names) <= MAX_METRICS:
            means = dict(zip(names, sums, strict=False))
            return ReadOnly({name: means[name] / ranks for name in metrics})
        self._warn_once(
            f"metrics are not averaged unless all ranks log the same names, {MAX_METRICS} at most"
        )
        return metrics
