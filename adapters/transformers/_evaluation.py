"""Reports one call of `evaluate` or `predict`: as part of the run that is open, or as a run of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import TrainerCallback

from .._adapter import Link, running
from .._patches import Patches
from .._reporter import Reporter

_STAGES = {"eval": "val"}


class TrainerReporter(Reporter, TrainerCallback):  # type: ignore[misc]
    """It is the last callback, so it sees what the others have decided."""

    framework = "transformers"

    def __init__(self, link: Link, trainer: Any, kind: Any = "fit", **options: Any) -> None:
        arguments = trainer.args
        super().__init__(
            link, trainer, kind, rank=arguments.process_index, world_size=arguments.world_size, **options
        )
        # Of the innermost evaluation that is open:
        self.metrics: dict[str, Any] | None = None
        self.batches: Any = None
        self.prefix_of_sets: str | None = (
            None  # if it is a call over several sets, which makes a call for each
        )
        trainer.add_callback(self)
        self.patches.callback(trainer.remove_callback, self)
        self.patches.wrap(trainer, "prediction_step", self.prediction_step)

    def prediction_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if self.batches:
            self.batches.report_batch(inputs_in(args, kwargs), output)
        return output

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **kwargs: Any) -> None:
        if self.metrics is not None:
            self.metrics.update(logs)


def evaluate(link: Link, trainer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    data = args[0] if args else kwargs.get("eval_dataset")
    prefix = _prefix(args, kwargs, "eval")
    is_several = isinstance(trainer.eval_dataset if data is None else data, dict)
    with _evaluating(
        link, trainer, "test" if prefix == "test" else "validate", prefix, is_several
    ) as metrics:
        returned = original(*args, **kwargs)
        metrics.update({} if is_several else returned or {})
    return returned


def predict(link: Link, trainer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _evaluating(link, trainer, "test", _prefix(args, kwargs, "test"), False) as metrics:
        output = original(*args, **kwargs)
        metrics.update(output.metrics or {})
    return output


@contextlib.contextmanager
def _evaluating(
    link: Link, trainer: Any, kind: str, prefix: str, is_several: bool
) -> Iterator[dict[str, Any]]:
    """Yields a dict for the metrics."""
    reporter = next((one for one in running if one.trainer is trainer), None)
    with Patches() as patches:
        if reporter is None:
            reporter = patches.enter_context(TrainerReporter(link, trainer, kind))
            reporter.name_parts(trainer.model)
            reporter.loop.start(params=trainer.args.to_dict())
        # The call for one of several sets has the prefix `eval_<name>`.
        stage = prefix.removeprefix(f"{reporter.prefix_of_sets}_") if reporter.prefix_of_sets else prefix
        stage = _STAGES.get(stage, stage)
        metrics: dict[str, Any] = {}
        patches.set(reporter, "metrics", metrics)
        patches.set(reporter, "prefix_of_sets", prefix if is_several else None)
        batches = None if is_several else patches.enter_context(reporter.loop.evaluation(stage))
        patches.set(reporter, "batches", batches)
        yield metrics
        named = {name.removeprefix(f"{prefix}_"): value for name, value in metrics.items() if name != "epoch"}
        reporter.loop.log_metrics(named, stage, "summary")


def inputs_in(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("inputs")


def _prefix(args: tuple[Any, ...], kwargs: Mapping[str, Any], default: str) -> str:
    return str(args[2] if len(args) > 2 else kwargs.get("metric_key_prefix", default))
