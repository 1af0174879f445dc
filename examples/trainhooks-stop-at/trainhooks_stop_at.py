"""A trainhooks plugin that stops training once a metric reaches a target."""

from collections.abc import Mapping

from trainhooks import Run, hookimpl


class StopAt:
    def __init__(self, *, metric: str = "accuracy", target: float = 0.99) -> None:
        self.metric = metric
        self.target = target

    @hookimpl
    def on_metrics(self, run: Run, metrics: Mapping[str, float], stage: str) -> None:
        if stage == "val" and self.metric in metrics and metrics[self.metric] >= self.target:
            run.stop(f"{self.metric} reached {self.target}")
