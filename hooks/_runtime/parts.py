"""The model, the optimizers and the scaler of a run, as far as they are known."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, Literal

from .._values.errors import ConfigError
from .state import RunState, weakly

Need = Literal["model", "weights", "gradients"]
HOW_TO_NAME = (
    "name them, as in hooks.loop(model=model, optimizers=[optimizer]) "
    "or adapter.attach(engine, model=model, optimizers=[optimizer])"
)


def name_parts(state: RunState, model: Any, optimizers: Any, scaler: Any) -> object:
    """The state holds them weakly. Returns what keeps them alive."""
    given = optimizers if isinstance(optimizers, Iterable) else [optimizers]
    found = list(dict.fromkeys(map(unwrap_optimizer, given)))
    state.model = weakly(None if model is None else _unwrap_model(model))
    state.named_optimizers = tuple(map(weakly, found))
    state.scaler = weakly(scaler if scaler is not None and scaler.is_enabled() else None)
    return model, found, scaler


def require(state: RunState, need: Need, plugin: str) -> None:
    model = state.model()
    if not state.optimizers if need == "gradients" else model is None:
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
