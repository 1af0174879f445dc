"""`IgniteAdapter`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ignite.engine import Engine

from trainhooks import ConfigError

from .._adapter import Adapter, Link
from ._evaluation import evaluate
from ._internals import PRIVATE_PARTS, handlers_of
from ._monai import find, is_monai
from ._resume import load_engine
from ._training import Training


def _report(link: Link, engine: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "stage" in link.settings:
        return evaluate(link, engine, run, *args, **kwargs)
    for handler in find(handlers_of(engine), "ValidationHandler"):  # MONAI's, which knows its evaluator
        if isinstance(handler.validator, Engine) and Adapter.link_of(handler.validator) is None:
            IgniteAdapter(link.hooks).attach(engine, {"val": handler.validator})
    return Training.report(link, engine, run, *args, **kwargs)


class _Stages(weakref.WeakKeyDictionary[Any, str]):
    """A trainer's evaluators, each with its stage. A copy of the trainer has none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stages, ()


class IgniteAdapter(Adapter):
    """Delivers the events of Ignite and MONAI engines to `hooks`."""

    takes = ("ignite.Engine",)
    private_parts = PRIVATE_PARTS
    entry_points: ClassVar = {"run": _report, "load_state_dict": load_engine}

    def attach(  # type: ignore[override]
        self,
        engine: Engine,
        evaluators: Mapping[str, Engine] | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        *,
        model: Any = None,
        optimizers: Any = None,
        scaler: Any = None,
        checkpoint: Any = None,
    ) -> None:
        """Report every later `engine.run()`.

        Args:
            engine: The trainer.
            evaluators: Engines whose metrics are reported, each under its key as the stage.
            output_transform: Turns `state.output` into the batch's loss, or a mapping of its metrics.
            model: The model, for plugins that act on training. MONAI's engines know this and the next two.
            optimizers: Its optimizers.
            scaler: Their GradScaler.
            checkpoint: What saves when a plugin requests it: a `Checkpoint`, MONAI's `CheckpointSaver`, or a
                function of the engine. By default the engine's own that saves the hooks.
        """
        evaluators = {} if evaluators is None else evaluators
        if not isinstance(evaluators, Mapping) or not all(isinstance(stage, str) for stage in evaluators):
            raise ConfigError('evaluators must map stage names to engines, as in {"val": evaluator}')
        for evaluator in evaluators.values():
            self.check(evaluator)
        if len({id(one) for one in (engine, *evaluators.values())}) <= len(evaluators):
            raise ConfigError("one engine is given twice: each stage needs an evaluator of its own")
        if not (checkpoint is None or callable(checkpoint) or is_monai(checkpoint, "CheckpointSaver")):
            raise ConfigError(
                f"checkpoint must be a Checkpoint or a function, not {type(checkpoint).__name__}"
            )
        parts = {"model": model, "optimizers": optimizers, "scaler": scaler}
        stage = "val" if is_monai(engine, "Evaluator") else None
        super().attach(engine, output_transform=output_transform, checkpoint=checkpoint, stage=stage, **parts)
        settings = engine._trainhooks.settings
        stages = settings.setdefault("stages", _Stages())
        for stage, evaluator in evaluators.items():
            stages[evaluator] = stage
            # An evaluator may serve several trainers. On its own, it reports to the last one's hooks.
            if link := self.link_of(evaluator):
                link.hooks = self.hooks
            super().attach(evaluator, stage=stage, **{name: settings.get(name) for name in parts})

    def detach(self, engine: Engine) -> None:
        """Undo `attach`, for the evaluators too. A run in progress is still reported to its end."""
        link = self.link_of(engine)
        for member in (engine, *(link.settings.get("stages", ()) if link else ())):
            super().detach(member)
