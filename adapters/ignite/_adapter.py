"""`IgniteAdapter`, and the methods that it adds to an engine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine

from trainhooks import ConfigError, Hooks

from .._checks import check_hooks, check_same_hooks, require_parts
from .._subclass import mix_in, mix_out
from ._evaluation import evaluation
from ._internals import PRIVATE_PARTS
from ._link import Given, Link
from ._monai import is_monai
from ._training import Training, trainings


class IgniteAdapter:
    """Delivers the events of Ignite and MONAI engines to `hooks`."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks = check_hooks(hooks)

    def attach(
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
                function of the engine. By default the engine's own `CheckpointSaver`.
        """
        evaluators = {} if evaluators is None else evaluators
        if not isinstance(evaluators, Mapping) or not all(isinstance(stage, str) for stage in evaluators):
            raise ConfigError('evaluators must map stage names to engines, as in {"val": evaluator}')
        engines = [engine, *evaluators.values()]
        for candidate in engines:
            if not isinstance(candidate, Engine):
                raise ConfigError(f"IgniteAdapter takes Ignite engines, not {type(candidate).__name__}")
        require_parts(engine, PRIVATE_PARTS, "ignite")
        if len(set(map(id, engines))) < len(engines):
            raise ConfigError("one engine is given twice: each stage needs an evaluator of its own")
        if not (checkpoint is None or callable(checkpoint) or is_monai(checkpoint, "CheckpointSaver")):
            raise ConfigError(
                f"checkpoint must be a Checkpoint or a function, not {type(checkpoint).__name__}"
            )
        link = getattr(engine, "_trainhooks", None) or Link(self.hooks)
        check_same_hooks(link.hooks, self.hooks)
        given = vars(Given(output_transform, model, optimizers, scaler, checkpoint))
        vars(link.given).update({name: value for name, value in given.items() if value is not None})
        members = [("val" if is_monai(engine, "Evaluator") else None, engine), *evaluators.items()]
        for stage, member in members:
            member._trainhooks, member._trainhooks_stage = link, stage
            link.stages[member] = stage
            mix_in(member, _Reported)

    def gradients_ready(self, optimizer: Any = None) -> None:
        """Call this in your step, after `unscale_` and before you clip, to have `on_gradients` fire there."""
        for training in trainings:
            if training.link.hooks is self.hooks:
                training.loop.gradients_ready(optimizer)

    def detach(self, engine: Engine) -> None:
        """Undo `attach`, for the evaluators too. A run in progress is still reported to its end."""
        link = getattr(engine, "_trainhooks", None)
        if link is not None and link.hooks is self.hooks:
            for member in {engine, *link.stages}:
                if getattr(member, "_trainhooks", None) is link:
                    mix_out(member, _Reported)
                    del member._trainhooks, member._trainhooks_stage


class _Reported:
    """Mixed into an attached engine. An EXCEPTION_RAISED handler would change where exceptions go."""

    _trainhooks: Link
    _trainhooks_stage: str | None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        link, stage = self._trainhooks, self._trainhooks_stage
        with Training(link, self).report() if stage is None else evaluation(link, self, stage):
            return super().run(*args, **kwargs)  # type: ignore[misc]

    def _handle_exception(self, error: BaseException) -> None:
        """Private to Ignite, and the only sign of an exception that the user's own handler swallows."""
        training = next((training for training in trainings if training.engine is self), None)
        with training.handling(error) if training else contextlib.nullcontext():
            super()._handle_exception(error)  # type: ignore[misc]
