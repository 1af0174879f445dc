"""The model, the optimizers and the scaler of a run, as far as they are known."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal

from .._values.errors import ConfigError

Need = Literal["model", "weights", "gradients"]
HOW_TO_NAME = (
    "name them, as in hooks.loop(model=model, optimizers=[optimizer]) "
    "or adapter.attach(engine, model=model, optimizers=[optimizer])"
)


class Parts:
    """It holds them weakly, so that a plugin which keeps the run does not keep the model."""

    def __init__(self) -> None:
        self.model = self.scaler = weakly(None)
        self.optimizers: list[Callable[[], Any]] = []

    def name(self, model: Any, optimizers: Any, scaler: Any) -> list[Any]:
        """Returns the optimizers, without their wrappers."""
        found = [
            unwrap_optimizer(one)
            for one in (optimizers if isinstance(optimizers, Iterable) else [optimizers])
        ]
        self.model = weakly(None if model is None else _unwrap_model(model))
        self.optimizers = list(map(weakly, dict.fromkeys(found)))
        self.scaler = weakly(scaler if scaler is not None and scaler.is_enabled() else None)
        return list(dict.fromkeys(found))

    def require(self, need: Need, plugin: str) -> None:
        model = self.model()
        if not self.optimizers if need == "gradients" else model is None:
            raise ConfigError(f"{plugin} needs the model and its optimizers: {HOW_TO_NAME}")
        if model is None or need == "model":
            return
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
            raise ConfigError(
                f"{plugin} cannot read the flattened {need} of FullyShardedDataParallel: leave it out"
                + ", or shard with fully_shard" * (need == "gradients")
            )
        if need == "weights" and any(hasattr(one, "placements") for one in model.parameters()):
            raise ConfigError(
                f"{plugin} needs the whole weights on each rank, and these are sharded: leave it out"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, ()


def weakly(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def unwrap_optimizer(optimizer: Any) -> Any:
    """The torch optimizer inside the wrappers that frameworks put around it."""
    torch = sys.modules.get("torch")
    while torch and isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        if not hasattr(optimizer, "param_groups"):  # a scheduler
            break
        optimizer = optimizer.optimizer
    if not (torch and isinstance(optimizer, torch.optim.Optimizer)):
        raise ConfigError(f"optimizers must be a list of torch optimizers, not of {type(optimizer).__name__}")
    try:
        optimizer.register_step_pre_hook(lambda *_: None).remove()
    except AttributeError:
        raise ConfigError(
            f"{type(optimizer).__name__} takes no hooks: name the optimizer inside it"
        ) from None
    return optimizer


def _unwrap_model(model: Any) -> Any:
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module)):
        raise ConfigError(
            f"model must be a torch.nn.Module, not {type(model).__name__}: use a ModuleDict for several"
        )
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrap_model(model.module)
    # Private, but `torch.compile` has no other way back.
    return _unwrap_model(model._orig_mod) if hasattr(model, "_orig_mod") else model
