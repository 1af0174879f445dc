"""The model, the optimizers and the scaler of a run, as far as they are known."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from .._values.errors import ConfigError
from .state import RunState, weakly
from .wrappers import is_flattened, is_schedule_free, parameters_of, unwrap_model, unwrap_optimizer

Need = Literal["model", "weights", "gradients", "averaging"]
HOW_TO_NAME = (
    "name them, as in hooks.loop(model=model, optimizers=[optimizer]) "
    "or adapter.attach(engine, model=model, optimizers=[optimizer])"
)


def name_parts(state: RunState, model: Any, optimizers: Any, scaler: Any) -> object:
    """The state holds them weakly. Returns what keeps them alive."""
    given = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    found = list(dict.fromkeys(map(unwrap_optimizer, given)))
    state.model = weakly(None if model is None else unwrap_model(model))
    state.named_optimizers = tuple(map(weakly, found))
    state.is_schedule_free = any(map(is_schedule_free, given))
    state.scaler = weakly(scaler if scaler is not None and scaler.is_enabled() else None)
    return model, found, scaler


def require(state: RunState, need: Need, plugin: str) -> None:
    model = state.model()
    lacks_optimizers = need in ("gradients", "averaging") and not state.optimizers
    if lacks_optimizers or (model is None and need != "gradients"):
        raise ConfigError(f"{plugin} needs the model and its optimizers: {HOW_TO_NAME}")
    if model is None or need == "model":
        return
    if any(map(is_flattened, model.modules())):
        fix = "leave it out, or shard with fully_shard" if need == "gradients" else "leave it out"
        raise ConfigError(f"{plugin} cannot read the flattened tensors of FullyShardedDataParallel: {fix}")
    if need == "gradients":
        refuse_copies(state, plugin)
        state.gradients_required = True
    # A DTensor has placements. Where a rank keeps a whole parameter empty, `ds_shape` is its true shape.
    elif any(hasattr(one, "placements") or hasattr(one, "ds_shape") for one in model.parameters()):
        raise ConfigError(
            f"{plugin} needs the whole weights on each rank, and these are sharded: leave it out"
        )
    elif need == "averaging" and state.is_schedule_free:
        raise ConfigError(f"a schedule-free optimizer averages the weights by itself: leave {plugin} out")


def refuse_copies(state: RunState, plugin: str) -> None:
    model = state.model()
    stepped = {id(one) for optimizer in state.optimizers for one in parameters_of(optimizer)}
    if model is not None and stepped.isdisjoint(map(id, model.parameters())):
        raise ConfigError(
            f"{plugin} cannot see the model's gradients, since the optimizers hold none of its parameters. "
            f"If they step a copy, as with ZeRO or master weights, leave it out"
        )
