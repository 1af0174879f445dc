"""`progress`: a bar, for loops and frameworks that have none of their own."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from trainhooks import Run, hookimpl, require_extra

__all__ = ["Progress"]

_MAX_METRICS_SHOWN = 4


class Progress:
    """Draws one bar for the whole of training, with the latest metrics. Off a terminal it draws nothing."""

    def __init__(self) -> None:
        require_extra("progress", "tqdm")
        self._is_terminal = bool(sys.stderr and sys.stderr.isatty())
        if not self._is_terminal:
            self._show = None  # type: ignore[assignment]  # merely listening would have every tensor read

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[misc]
            monitor_interval = 0  # its thread would outlive the run

        self._shown: dict[str, float] = {}
        self._bar = Bar(
            initial=run.iteration,
            total=run.total_iterations,
            disable=run.kind != "fit" or not self._is_terminal,
            dynamic_ncols=True,
            miniters=1,
        )

    @hookimpl
    def on_epoch_start(self, epoch: int) -> None:
        self._bar.set_description(f"epoch {epoch}", refresh=False)

    @hookimpl(specname="on_metrics")
    def _show(self, metrics: Mapping[str, float], stage: str) -> None:
        # The first two of each delivery, so that training leaves room for a validation.
        for name, value in list(metrics.items())[:2] if stage != "system" else ():
            label = name if stage == "train" else f"{stage}/{name}"
            if label.isprintable() and (label in self._shown or len(self._shown) < _MAX_METRICS_SHOWN):
                self._shown[label] = value
        self._bar.set_postfix(self._shown, refresh=False)

    @hookimpl
    def on_iteration_end(self, run: Run) -> None:
        self._bar.total = run.total_iterations  # it may become known late
        self._bar.update()

    @hookimpl
    def on_run_end(self) -> None:
        self._bar.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_bar": None}
