"""An attached trainer's hooks, and the evaluation that it is in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trainhooks import Evaluation, Hooks, Loop

from .._parts import name_found_parts
from ._reading import Window

_STAGES = {"eval": "val"}


class Call(NamedTuple):
    """One call of `evaluate` or `predict`."""

    loop: Loop
    prefix: str
    batches: Evaluation | None  # none for a call over several sets, which makes one call for each
    metrics: dict[str, Any]


class Link:
    def __init__(self, hooks: Hooks) -> None:
        self.hooks = hooks
        self.save_at_stop = False
        self.window = Window()
        self.training: Any = None
        self.evaluation: Call | None = None

    def loop(self, trainer: Any, kind: Any, catch_up: Callable[[], None] | None = None) -> Loop:
        place = {"rank": trainer.args.process_index, "world_size": trainer.args.world_size}
        return self.hooks.loop(
            kind,
            framework="transformers",
            native=trainer,
            catch_up=catch_up,
            reading=self.window.reading(),
            **place,
        )

    @contextlib.contextmanager
    def evaluating(self, trainer: Any, kind: str, prefix: str, several: bool) -> Iterator[dict[str, Any]]:
        """Yields a dict for the metrics. They join the run that is open, or else make a run of their own."""
        outer = self.evaluation
        with contextlib.ExitStack() as stack:
            if running := outer or self.training:
                loop = running.loop
            else:
                loop = self.loop(trainer, kind)
                name_found_parts(loop, trainer.model)
                loop.start(params=trainer.args.to_dict())
                stack.push(loop.__exit__)
            # The call for one of several sets has the prefix `eval_<name>`.
            stage = prefix.removeprefix(f"{outer.prefix}_") if outer and not outer.batches else prefix
            stage = _STAGES.get(stage, stage)
            batches = None if several else stack.enter_context(loop.evaluation(stage))
            self.evaluation = evaluation = Call(loop, prefix, batches, {})
            stack.callback(setattr, self, "evaluation", outer)
            yield evaluation.metrics
            evaluation.metrics.pop("epoch", None)
            metrics = {name.removeprefix(f"{prefix}_"): value for name, value in evaluation.metrics.items()}
            loop.log_metrics(metrics, stage, "summary")
        if self.training:
            self.training.obey()
