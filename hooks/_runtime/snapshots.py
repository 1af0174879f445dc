"""Small copies of a model's tensors, which tell what happened to them between two moments."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .._values.errors import ConfigError
from .wrappers import parameters_of

_SAMPLE_SIZE = 4
# The buffers in which normalisation layers and quantisers keep what they have seen of the data.
_STATISTICS = ("running_", "num_batches_tracked", "min_val", "max_val")


class RunningStatistics:
    """A model's running statistics as they stood at the last update."""

    def __init__(self, model: Any) -> None:
        self._places = [
            (module, name)
            for module in (() if model is None else model.modules())
            for name, _ in module.named_buffers(recurse=False)
            if name.startswith(_STATISTICS)
        ]
        self._copies: list[tuple[Any, Any]] = []
        self.take()

    def take(self) -> None:
        if self._places:
            torch = sys.modules["torch"]
            buffers = [getattr(module, name) for module, name in self._places]
            buffers = [one for one in buffers if not torch.nn.parameter.is_lazy(one)]
            self._copies = list(zip(buffers, buffers and torch._foreach_mul(buffers, 1), strict=True))

    def put_back(self) -> None:
        for buffer, copy in self._copies:
            if buffer.shape == copy.shape:  # a quantiser's get theirs in the first forward pass
                buffer.data.copy_(copy)  # unseen by autograd, since another backward pass may follow


class GradientSample:
    """The norms of a few of an optimizer's gradients as the last backward pass left them."""

    def __init__(self, optimizer: Any, is_wanted: bool) -> None:
        self._parameters = _sample_of(optimizer) if is_wanted else []
        self.forget()

    def forget(self) -> None:
        self.is_clipped = False
        self._is_changed = False
        self._norms: list[Any] = []

    def before_backward(self) -> None:
        """What is added to gradients that were clipped is no longer the unclipped whole."""
        self._is_changed = self.is_clipped and any(one.grad is not None for one in self._parameters)

    def take(self) -> None:
        self._norms = self._measure()

    def has_changed(self) -> bool:
        pairs = zip(self._norms, self._measure() if self._norms else (), strict=False)
        return self._is_changed or any(
            abs(then.item() - now.item()) > 0 for then, now in pairs
        )  # not for NaN

    @contextlib.contextmanager
    def allowing_change(self) -> Iterator[None]:
        self._is_changed = self.has_changed()
        yield
        self.take()

    def _measure(self) -> list[Any]:
        gradients = [_local(one.grad) for one in self._parameters if one.grad is not None]
        dense = [gradient for gradient in gradients if not gradient.is_sparse]
        return dense and list(sys.modules["torch"]._foreach_norm(dense))


class UnseenUpdates:
    """Notices weights that move from batch to batch although no optimizer has made a step."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._weights = _sample_of(optimizers[0])[:1]
        self._iteration = 0
        self._norms: set[float] = set()

    def refuse_any(self, iteration: int) -> None:
        for weight in self._weights if iteration != self._iteration else ():
            self._norms.add(float(f"{_local(weight.detach()).float().norm().item():.6e}"))
        self._iteration = iteration
        # One change proves nothing: some layers set their weights from the first batch.
        if len(self._norms) > 3:
            raise ConfigError(
                "the weights change, but no step() of the run's optimizers was called, so plugins cannot "
                "follow the updates: name the torch optimizer that makes them, or leave those plugins out"
            )


def _sample_of(optimizer: Any) -> list[Any]:
    """Some trained parameters from all through the model, the last first."""
    trained = [one for one in parameters_of(optimizer) if one.requires_grad]
    return trained[:: -max(len(trained) // _SAMPLE_SIZE, 1)]


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
