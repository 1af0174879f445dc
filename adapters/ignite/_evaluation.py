"""Reports one `run()` of an evaluator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ignite.engine import Events

from .._adapter import Link, running
from .._patches import Patches
from ._engine import EngineReporter
from ._internals import FreshMetrics
from ._training import Training


def evaluate(link: Link, engine: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It is part of the trainer's run if there is one, or else a run of its own."""
    trainings = (one for one in reversed(running) if isinstance(one, Training))
    owners = (
        one for one in trainings if engine in one.link.settings["stages"] or one.link.hooks is link.hooks
    )
    training = next(owners, None)
    stage = link.settings["stage"]
    with Patches() as patches:
        fresh = patches.enter_context(contextlib.closing(FreshMetrics(engine)))
        if training:
            stage = training.link.settings["stages"].get(engine, stage)
        reporter = training or patches.enter_context(
            EngineReporter(link, engine, "test" if stage == "test" else "validate")
        )
        loop = reporter.loop

        def report_metrics() -> None:
            # Before the end, a running metric holds only a part of the data.
            if engine.last_event_name != Events.ITERATION_COMPLETED and (metrics := fresh.take()):
                loop.log_metrics(metrics, stage, "summary")

        def started() -> None:
            """It comes after the user's handlers, which may load the weights."""
            batches = patches.enter_context(loop.evaluation(stage))
            if loop.hears("on_batch"):
                handler = engine.add_event_handler(
                    Events.ITERATION_COMPLETED,
                    lambda: batches.report_batch(engine.state.batch, engine.state.output),
                )
                patches.enter_context(handler)

        reporter.start()
        patches.set(reporter, "report_summary", report_metrics)
        reporter.watch_saves(engine, patches)
        patches.enter_context(engine.add_event_handler(Events.STARTED, started))
        state = run(*args, **kwargs)
        report_metrics()
        return state
