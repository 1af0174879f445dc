"""Reports one `run()` of an evaluator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ignite.engine import Events

from . import _internals as internals
from ._link import Link
from ._training import on_checkpoint, trainings


@contextlib.contextmanager
def evaluation(link: Link, engine: Any, stage: str) -> Iterator[None]:
    """It is part of the trainer's run if there is one, or else a run of its own."""
    with contextlib.ExitStack() as stack:
        fresh = stack.enter_context(contextlib.closing(internals.FreshMetrics(engine)))

        def report() -> None:
            # Before the end, a running metric holds only a part of the data.
            if engine.last_event_name != Events.ITERATION_COMPLETED and (metrics := fresh.take()):
                loop.log_metrics(metrics, stage, "summary")

        # An evaluator may serve several trainers, and remembers only the last that it was attached with.
        owners = (t for t in reversed(trainings) if engine in t.link.stages or t.link.hooks is link.hooks)
        if training := next(owners, None):
            stage = training.link.stages.get(engine) or stage
            training.start()
            loop, training.evaluating = training.loop, report
            stack.callback(setattr, training, "evaluating", None)
        else:
            kind: Any = "test" if stage == "test" else "validate"
            loop = link.hooks.loop(kind, framework="ignite", native=engine, catch_up=report)
            link.name_parts(loop, engine)
            stack.enter_context(loop)
        stack.enter_context(on_checkpoint(engine, loop.log_checkpoint))
        with contextlib.ExitStack() as announced:

            def started() -> None:
                """It comes after the user's handlers, which may load the weights."""
                batches = announced.enter_context(loop.evaluation(stage))
                if loop.hears("on_batch"):
                    announced.enter_context(
                        engine.add_event_handler(
                            Events.ITERATION_COMPLETED,
                            lambda: batches.report_batch(engine.state.batch, engine.state.output),
                        )
                    )

            announced.enter_context(engine.add_event_handler(Events.STARTED, started))
            yield
            report()
        if training and loop.run.world_size == 1:  # with more ranks, perhaps only this one evaluates
            training.obey()
