"""The one rule for what the model and the optimizer are, inside whatever wraps them."""

from __future__ import annotations

import sys
from typing import Any

from .._values.errors import ConfigError


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def layers_of(optimizer: Any) -> list[Any]:
    """An optimizer and those inside it. A wrapper is one that holds another over the same parameters.

    The last of them makes the update, however the outer ones are driven.
    """
    layers = [optimizer]
    for layer in layers:  # it grows meanwhile
        held = [one for one in getattr(layer, "__dict__", {}).values() if _is_optimizer(one)]
        layers += [one for one in held if one not in layers and _have_same_parameters(layer, one)][:1]
    return layers


def unwrap_optimizer(optimizer: Any) -> Any:
    torch = sys.modules.get("torch")
    innermost = layers_of(optimizer)[-1]
    if not (torch and isinstance(innermost, torch.optim.Optimizer)):
        raise ConfigError(f"optimizers must be a list of torch optimizers, not of {type(optimizer).__name__}")
    try:
        innermost.register_step_pre_hook(lambda *_: None).remove()
    except AttributeError:
        raise ConfigError(
            f"{type(innermost).__name__} takes no hooks: name the optimizer inside it"
        ) from None
    return innermost


def is_schedule_free(optimizer: Any) -> bool:
    """Such an optimizer moves the weights in `eval()`. A framework's wrapper has one only to pass it on."""
    *wrappers, innermost = layers_of(optimizer)
    return hasattr(innermost, "eval") or any(hasattr(wrapper, "train_mode") for wrapper in wrappers)


def unwrap_model(model: Any) -> Any:
    """A wrapper passes calls, or unknown attributes, on to its `module`."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module)):
        raise ConfigError(
            f"model must be a torch.nn.Module, not {type(model).__name__}: use a ModuleDict for several"
        )
    if "_orig_mod" in dict(model.named_children()):  # private, but `torch.compile` has no other way back
        return unwrap_model(model._orig_mod)
    is_parallel = isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
    passes_on = type(model).__getattr__ is not torch.nn.Module.__getattr__ and not is_flattened(model)
    inner = getattr(model, "module", None) if is_parallel or passes_on else None
    return unwrap_model(inner) if isinstance(inner, torch.nn.Module) else model


def is_flattened(module: Any) -> bool:
    return type(module).__name__ == "FullyShardedDataParallel"


def _is_optimizer(value: Any) -> bool:
    return hasattr(value, "step") and hasattr(value, "param_groups")


def _have_same_parameters(outer: Any, inner: Any) -> bool:
    return _is_optimizer(outer) and [*map(id, parameters_of(outer))] == [*map(id, parameters_of(inner))]
