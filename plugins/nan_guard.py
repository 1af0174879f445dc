"""Ends a run whose metrics are no longer numbers."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Literal

from trainhooks import ConfigError, Run, hookimpl

__all__ = ["NanGuard"]


class NanGuard:
    """Ends the run at a NaN or an infinity on any rank. It sees each batch's loss, logged or not.

    Args:
        action: `fail` raises `FloatingPointError`; `stop` ends the run cleanly.
        ignore: Names of metrics that may be non-finite.
    """

    all_ranks = True
    critical = True

    def __init__(
        self, *, action: Literal["fail", "stop"] = "fail", ignore: Collection[str] | str = ()
    ) -> None:
        if action not in ("fail", "stop"):
            raise ConfigError(f"nan-guard's 'action' must be 'fail' or 'stop', not {action!r}")
        self._action = action
        self._ignore = frozenset([ignore] if isinstance(ignore, str) else ignore)

    @hookimpl
    def on_metrics(self, run: Run, metrics: Mapping[str, float], stage: str, iteration: int) -> None:
        self._judge(run, metrics, stage, iteration)

    @hookimpl
    def on_unlogged_losses(self, run: Run, losses: Mapping[str, float], iteration: int) -> None:
        self._judge(run, losses, "train", iteration)

    def _judge(self, run: Run, metrics: Mapping[str, float], stage: str, iteration: int) -> None:
        for name, value in metrics.items():
            if not math.isfinite(value) and name not in self._ignore:
                where = f" on rank {run.rank}" if run.world_size > 1 else ""
                finding = f"{stage} metric {name!r} is {value} at iteration {iteration}{where}"
                if self._action == "fail":
                    raise FloatingPointError(finding)
                run.stop(finding)
