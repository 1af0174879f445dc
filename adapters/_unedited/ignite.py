"""Ignite's and MONAI's engines under `trainhooks run`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from trainhooks.unedited import Framework


class Ignite(Framework):
    trainers = {"ignite.engine.engine:Engine": ">=0.5.3"}  # noqa: RUF012
    methods = ("run",)
    _has_trained = False

    def run(self, trainer: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        from ignite.engine import Engine

        from ..ignite import IgniteAdapter

        if IgniteAdapter.link_of(trainer) is None:
            parts = _parts_named_by(trainer._process_function)
            has_length = args[1:2] or kwargs.keys() & {"max_epochs", "max_iters"} or trainer.state.max_epochs
            # Ignite has one class for both. An evaluator makes a single pass, and steps no optimizer.
            if has_length or parts["optimizers"] or not (parts["model"] or self._has_trained):
                self._has_trained = True
                IgniteAdapter.attach_by_default(self.hooks, trainer, **parts)
            else:
                IgniteAdapter(self.hooks).attach(Engine(lambda *_: None), {"val": trainer}, **parts)
        return trainer.run(*args, **kwargs)

    def run_inside(self, outer: Any, trainer: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        from ignite.engine import Engine

        from ..ignite import IgniteAdapter

        own = IgniteAdapter.link_of(trainer)
        outers = IgniteAdapter.link_of(outer)
        if isinstance(outer, Engine) and outers and (own is None or own.is_default):
            IgniteAdapter(outers.hooks).attach(outer, {"val": trainer})
        return trainer.run(*args, **kwargs)


def _parts_named_by(step: Callable[..., Any]) -> dict[str, Any]:
    """The optimizers and scaler that a step refers to, and the smallest module with all that they train."""
    import torch

    named = [*getattr(step, "args", ()), *getattr(step, "keywords", {}).values()]  # of a partial
    named += getattr(getattr(step, "__self__", step), "__dict__", {}).values()
    with contextlib.suppress(
        TypeError, ValueError
    ):  # it is no function, or one of its names has no value yet
        variables = inspect.getclosurevars(step)
        named += [*variables.nonlocals.values(), *variables.globals.values()]

    def all_of(kind: type) -> list[Any]:
        return list(dict.fromkeys(one for one in named if isinstance(one, kind)))

    optimizers = all_of(torch.optim.Optimizer)
    trained = {weight for one in optimizers for group in one.param_groups for weight in group["params"]}
    weights = {module: set(module.parameters()) for module in all_of(torch.nn.Module)}
    models = [module for module in weights if weights[module] and weights[module] >= trained]
    return {
        "model": min(models, key=lambda module: len(weights[module]), default=None),
        "optimizers": optimizers or None,
        "scaler": next(iter(all_of(torch.amp.GradScaler)), None),
    }
