"""`ema`: an exponential moving average of the weights, which evaluations see."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from trainhooks import ConfigError, Run, StateError, hookimpl

__all__ = ["EMA"]

_STATE_VERSION = 1


class EMA:
    """Averages the parameters that are trained, and the buffers, starting from their first values.

    Args:
        decay: The share of the average that each step keeps.
    """

    all_ranks = critical = part_of_model = True

    def __init__(self, decay: float = 0.999) -> None:
        if isinstance(decay, bool) or not (isinstance(decay, int | float) and 0 <= decay <= 1):
            raise ConfigError(f"ema's 'decay' must be a number from 0 to 1, not {decay!r}")
        self._decay = decay
        self._average: dict[str, Any] = {}
        self._saved_names: set[str] = set()  # a buffer that no checkpoint holds is a cache
        self._updated: Run | None = None  # set while the average lags behind the weights
        self._evaluations = 0
        self._swapped: contextlib.ExitStack | None = None

    def copy_to(self, model: Any) -> None:
        """Write the average into a model, such as the trained one before you export it."""
        self._advance()
        if not self._average:
            raise StateError("ema has no average yet: train first, or load the hooks' state")
        with _no_grad():
            for weight, average in self._pairs(model):
                weight.copy_(average)

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        if run.kind == "fit" and not run.resumed:
            self._average = {}
        if run.kind == "fit" or self._average:
            run.require("weights", plugin="ema")
        if run.kind == "fit":
            run.require("gradients", plugin="ema")
            self._saved_names = set(run.model.state_dict(keep_vars=True))
            with _no_grad():
                self._pairs(run.model, extend=True)

    @hookimpl
    def on_update(self, run: Run) -> None:
        self._updated = run  # another optimizer may still follow in this step

    @hookimpl(tryfirst=True)
    def on_iteration_end(self) -> None:
        self._advance()

    @hookimpl(tryfirst=True)
    def on_epoch_end(self) -> None:
        self._advance()

    @hookimpl(tryfirst=True)
    def on_eval_start(self, run: Run) -> None:
        self._advance()
        self._evaluations += 1
        if self._evaluations > 1 or not self._average:
            return
        run.require("weights", plugin="ema")
        self._swapped, trained = contextlib.ExitStack(), {}
        with _no_grad():
            for weight, average in self._pairs(run.model):
                trained[weight] = weight.clone()
                self._swapped.callback(weight.copy_, trained[weight])
                weight.copy_(average)
        for module in run.model.modules():
            hook = functools.partial(_save_trained_weights, trained)
            self._swapped.enter_context(module.register_state_dict_post_hook(hook))

    @hookimpl(trylast=True)
    def on_eval_end(self) -> None:
        self._evaluations -= 1
        if self._swapped and not self._evaluations:
            with _no_grad():
                self._swapped.close()
            self._swapped = None

    @hookimpl(tryfirst=True)
    def on_run_end(self) -> None:
        self._advance()

    def state_dict(self) -> dict[str, Any]:
        self._advance()
        return {"version": _STATE_VERSION, "average": self._average}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["version"] != _STATE_VERSION:
            raise StateError(f"ema's saved state has version {state['version']}: upgrade trainhooks")
        self._average, self._updated = dict(state["average"]), None

    def _advance(self) -> None:
        run, self._updated = self._updated, None
        if run is None:
            return
        import torch

        averages, weights = [], []
        with _no_grad():
            for weight, average in self._pairs(run.model, extend=True):
                if average.is_floating_point() or average.is_complex():
                    averages.append(average)
                    weights.append(weight if weight.dtype is average.dtype else weight.to(average.dtype))
                else:  # a count has no average
                    average.copy_(weight)
            if averages:
                torch._foreach_lerp_(averages, weights, 1 - self._decay)

    def _pairs(self, model: Any, *, extend: bool = False) -> list[tuple[Any, Any]]:
        """Each averaged tensor of the model, with its average on the same device."""
        import torch

        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
        weights = parameters | buffers
        for name in [name for name in weights if name not in self._average] if extend else ():
            weight = weights[name]
            if (
                weight.requires_grad or (name in buffers and name in self._saved_names)
            ) and not torch.nn.parameter.is_lazy(weight):
                # In half precision, a step of a thousandth would be rounded away.
                wide = torch.float32 if weight.dtype in (torch.float16, torch.bfloat16) else weight.dtype
                self._average[name] = weight.detach().to(wide, copy=True)
        pairs = []
        for name, average in self._average.items():
            weight = weights.get(name)
            if weight is None or weight.shape != average.shape:
                raise StateError(f"ema's average is of another model: this one has no {name!r} of that shape")
            if average.device != weight.device:
                average = self._average[name] = average.to(weight.device)
            pairs.append((weight, average))
        return pairs


def _save_trained_weights(trained: dict[Any, Any], module: Any, state: Any, prefix: str, _: Any) -> None:
    own = {"recurse": False, "remove_duplicate": False}
    for name, weight in (*module.named_parameters(**own), *module.named_buffers(**own)):
        if weight in trained and prefix + name in state:
            state[prefix + name] = trained[weight]


@contextlib.contextmanager
def _no_grad() -> Iterator[None]:
    import torch

    # A tensor made in inference mode, as evaluations often are, could not be changed after it.
    with torch.inference_mode(False), torch.no_grad():
        yield
