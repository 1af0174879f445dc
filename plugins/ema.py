"""`ema`: an exponential moving average of the weights, which is what gets scored, saved and shipped."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from trainhooks import Run, StateError, get_logger, hookimpl
from trainhooks.support import Count, Fraction, WarnOnce, Whole, checked, version_of

__all__ = ["EMA"]

log = get_logger(__name__)

_STATE_VERSION = 2
_PAST_ANY_WARMUP = 2**60
# What wrappers, such as those of `torch.compile` and of activation checkpointing, add to a tensor's name.
_WRAPPERS = re.compile(
    r"\b(_forward_module\.(_orig_mod\.)?(module\.)?|(_orig_mod|_checkpoint_wrapped_module)\.)"
)

_Tensors = dict[str, Any]


@contextlib.contextmanager
def _no_grad() -> Iterator[None]:
    import torch

    # A tensor made in inference mode, as evaluations often are, could not be changed after it.
    with torch.inference_mode(False), torch.no_grad():
        yield


class EMA:
    """Averages the trained parameters and the running statistics. After a fit, the model holds the average.

    Args:
        decay: The share of the average that an update keeps.
        warmup: Let update n keep at most (1 + n) / (10 + n), so that the first weights are soon forgotten.
        every: Update the average at every Nth step.
        start: The step whose weights the average starts from. Until then there is none.
    """

    all_ranks = True
    part_of_model = True

    @checked
    def __init__(
        self, decay: Fraction = 0.999, *, warmup: bool = True, every: Count = 1, start: Whole = 0
    ) -> None:
        self._decay = decay
        self._warmup = warmup
        self._every = every
        self._start = start
        self._average: _Tensors = {}  # with copies of the buffers that have no average
        self._updates = 0
        # The weights that belong with the average. `None` means that they are in the model.
        self._trained: _Tensors | None = None
        self._fit: Run | None = None
        self._step_to_average: int | None = None
        self._writes: list[tuple[Any, int]] = []  # each trained parameter, and how often it was written to
        self._uses = 0  # evaluations and saves in progress
        self._is_swapped = False
        self._is_evaluated = False  # whether the average has had a chance to be scored
        self._warn_once = WarnOnce(log)

    def copy_to(self, model: Any) -> None:
        """Write the average into a model, such as a new one to export."""
        self._bring_up_to_date()
        if not self._average:
            raise StateError("ema has no average yet: train first, or load the hooks' state")
        self._is_evaluated = True
        _write(self._average, _named(*model.named_parameters(), *model.named_buffers()))

    @hookimpl(tryfirst=True)
    def on_run_start(self, run: Run) -> None:
        if run.kind != "fit":
            return
        run.require("averaging", plugin="ema")
        if self._trained is None:  # new hooks, or a state of version 1, whose model file is never the average
            goes_on = run.resumed
        elif _holds(run.model, self._average, names=self._trained):
            _write(self._trained, _weights(run.model))
            goes_on = True
        else:
            goes_on = _holds(run.model, self._trained, names=self._trained)
        if not goes_on:
            if run.resumed and self._average:
                log.warning("ema starts a new average: the model's weights are not those of the saved one")
            self._average = {}
            self._updates = 0
        self._fit = run
        if self._average or run.step >= self._start:
            self._pair_up(run.model)
        self._note_trained_weights([one for one in run.model.parameters() if one.requires_grad])

    @hookimpl
    def on_update(self, step: int) -> None:
        self._step_to_average = step  # another optimizer may still follow in this step

    @hookimpl(tryfirst=True)
    def on_iteration_end(self) -> None:
        self._advance()
        self._note_trained_weights()

    @hookimpl(tryfirst=True)
    def on_epoch_end(self, run: Run) -> None:
        self._advance()
        self._scores_trained_weights(run)

    @hookimpl(tryfirst=True)
    def on_eval_start(self, run: Run) -> None:
        self._is_evaluated = True
        self.on_save_start(run)

    @hookimpl(tryfirst=True)
    def on_save_start(self, run: Run) -> None:
        self._uses += 1
        if self._uses == 1:
            self._is_swapped = self._swap_in(run)

    @hookimpl(trylast=True)
    def on_eval_end(self, run: Run) -> None:
        self._uses -= 1
        if self._is_swapped and not self._uses:
            self._is_swapped = False
            _write(self._trained or {}, _weights(run.model))
            self._note_trained_weights()

    @hookimpl(trylast=True)
    def on_save_end(self, run: Run) -> None:
        self.on_eval_end(run)

    @hookimpl(tryfirst=True)
    def on_run_end(self, run: Run) -> None:
        if self._fit and not self._scores_trained_weights(run):
            self._swap_in(run)
        self._fit = None
        self._writes = []

    def state_dict(self) -> dict[str, Any]:
        self._bring_up_to_date()
        trained = self._trained
        if trained is None and self._fit:
            trained = self._averaged_weights(self._fit.model)
        return {
            "version": _STATE_VERSION,
            "average": self._average,
            "trained": trained,
            "updates": self._updates,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = _upgrade(state)
        self._average = dict(state["average"])
        self._trained = state["trained"]
        self._updates = state["updates"]
        self._step_to_average = None

    def _scores_trained_weights(self, run: Run) -> bool:
        """A plain loop may validate without saying when. It must not ship weights that it never scored."""
        is_unannounced = run.framework == "loop" and run.has_scores and not self._is_evaluated
        if is_unannounced:
            self._warn_once(
                "ema's average is not scored, so the model keeps its trained weights. "
                'To score and ship the average, validate inside `with loop.evaluation("val"):`'
            )
        return is_unannounced

    def _swap_in(self, run: Run) -> bool:
        """Put the average in the place of the trained weights. Any other weights are left alone."""
        self._bring_up_to_date()
        if not self._average:
            return False
        run.require("weights", plugin="ema")
        if self._trained is not None and not _holds(run.model, self._trained, names=self._trained):
            return False
        weights = self._averaged_weights(run.model)
        with _no_grad():
            self._trained = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}
        _write({name: self._average[name] for name in weights}, weights)
        return True

    def _averaged_weights(self, model: Any) -> _Tensors:
        return {name: weight for name, weight in _weights(model).items() if name in self._average}

    def _note_trained_weights(self, parameters: list[Any] | None = None) -> None:
        if self._fit and not self._is_swapped:
            self._trained = None
            self._writes = [(one, one._version) for one in parameters or (one for one, _ in self._writes)]

    @_no_grad()
    def _bring_up_to_date(self) -> None:
        """Do what a step leaves out, before the average is used."""
        self._advance()
        if not (self._fit and self._average and self._trained is None):
            return
        if all(one._version != writes for one, writes in self._writes):
            self._trained = {}  # the user has loaded other weights
            return
        model = self._fit.model
        for weight, average in self._pair_up(model):
            average.copy_(average.where(average.isfinite(), weight))  # infinities average to NaN
        # A buffer that no checkpoint holds is a cache.
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        copies = {
            name: one.clone() for name, one in _named(*model.named_buffers()).items() if id(one) in saved
        }
        self._average = copies | {name: self._average[name] for name in self._averaged_weights(model)}

    def _advance(self) -> None:
        step = self._step_to_average
        self._step_to_average = None
        if step is None or self._fit is None:
            return
        if self._average and step % self._every == 0:
            self._update_average(self._fit.model)
        elif not self._average and step >= self._start:
            self._pair_up(self._fit.model)
        self._note_trained_weights()

    @_no_grad()
    def _update_average(self, model: Any) -> None:
        import torch

        self._updates += 1
        kept = min(self._decay, (1 + self._updates) / (10 + self._updates)) if self._warmup else self._decay
        pairs = self._pair_up(model)
        weights = [one if one.dtype is average.dtype else one.to(average.dtype) for one, average in pairs]
        torch._foreach_lerp_([average for _, average in pairs], weights, 1 - kept)

    def _pair_up(self, model: Any) -> list[tuple[Any, Any]]:
        """Each averaged tensor with its average, on its device. One that is new gets an average."""
        import torch

        pairs = []
        for name, weight in _weights(model).items():
            average = self._average.get(name)
            if average is None or average.shape != weight.shape:
                is_frozen = isinstance(weight, torch.nn.Parameter) and not weight.requires_grad
                if is_frozen or torch.nn.parameter.is_lazy(weight):
                    continue
                average = self._first_average(name, weight)
                self._average[name] = average
            if average.device != weight.device:
                average = average.to(weight.device)
                self._average[name] = average
            pairs.append((weight, average))
        return pairs

    @_no_grad()
    def _first_average(self, name: str, weight: Any) -> Any:
        import torch

        # In half precision, a step of a thousandth would be rounded away.
        wide = torch.promote_types(weight.dtype, torch.float32)
        # Pruning renames `weight` to `weight_orig`, and back once its zeros are made permanent.
        if name.endswith("_orig") and name.removesuffix("_orig") in self._average:
            return self._average.pop(name.removesuffix("_orig"))
        if f"{name}_mask" in self._average and f"{name}_orig" in self._average:
            return self._average.pop(f"{name}_orig").to(weight.device) * (weight != 0)
        return weight.to(wide, copy=True)


def _upgrade(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if version_of(state, _STATE_VERSION, "ema") == 1:
        return {"average": _named(*state["average"].items()), "trained": None, "updates": _PAST_ANY_WARMUP}
    return state


def _weights(model: Any) -> _Tensors:
    """The parameters and the running statistics."""
    statistics = [(name, one) for name, one in model.named_buffers() if _is_statistic(name, one)]
    return _named(*model.named_parameters(), *statistics)


def _is_statistic(name: str, buffer: Any) -> bool:
    return name.rpartition(".")[2].startswith("running_") and bool(buffer.is_floating_point())


def _named(*tensors: tuple[str, Any]) -> _Tensors:
    return {_plain_name(name): tensor for name, tensor in tensors}


@functools.cache
def _plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _holds(model: Any, saved: _Tensors, *, names: _Tensors) -> bool:
    """Whether the model's parameters are these. Its statistics may have moved on since."""
    weights = _weights(model)
    return bool(names) and all(
        name in weights and (_is_statistic(name, weights[name]) or _equal(weights[name], saved[name]))
        for name in names
    )


def _equal(weight: Any, saved: Any) -> bool:
    return bool(weight.equal(saved.to(weight)))


@_no_grad()
def _write(values: _Tensors, targets: _Tensors) -> None:
    for name, value in values.items():
        # A quantiser's buffers get their shape in the first forward pass, so only parameters must fit.
        if name not in targets or (targets[name].requires_grad and targets[name].shape != value.shape):
            raise StateError(f"ema's average is of another model: this one has no {name!r} of that shape")
    for name, value in values.items():
        if targets[name].shape != value.shape:
            targets[name].resize_(value.shape)
        targets[name].copy_(value)
