"""`nan-guard`: ends a run whose metrics are no longer numbers, and keeps its checkpoints good."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from trainhooks import Run, hookimpl
from trainhooks.support import checked

__all__ = ["NanGuard"]

# Such as a Dice score for each class, of which an absent one has none.
_ELEMENT_OF_A_VECTOR = re.compile(r"/\d+$")


class NanGuard:
    """Ends the run at a NaN or an infinity on any rank. It sees each batch's loss, logged or not.

    Args:
        action: `fail` raises `FloatingPointError`; `stop` ends the run cleanly. Neither lets a save follow.
        ignore: Names of metrics that may be non-finite.
    """

    all_ranks = True
    critical = True

    @checked
    def __init__(
        self, *, action: Literal["fail", "stop"] = "fail", ignore: Collection[str] | str = ()
    ) -> None:
        self._action = action
        self._ignore = frozenset([ignore] if isinstance(ignore, str) else ignore)

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._infinite_by_design = _non_finite_weights(run.model) if run.kind == "fit" else set()

    @hookimpl
    def on_metrics(self, run: Run, metrics: Mapping[str, float], stage: str, iteration: int) -> None:
        for name, value in metrics.items():
            if not (math.isfinite(value) or name in self._ignore or _ELEMENT_OF_A_VECTOR.search(name)):
                self._end(run, f"{stage} metric {name!r} is {value}", iteration)

    @hookimpl
    def on_unlogged_losses(self, run: Run, losses: Mapping[str, float], iteration: int) -> None:
        self.on_metrics(run, losses, "train", iteration)

    @hookimpl
    def on_save_check(self, run: Run, optimizers: Any) -> None:
        """A bad gradient, also another rank's, spoils the weights a step before any loss here shows it."""
        spoiled = _non_finite_weights(run.model) - self._infinite_by_design
        if spoiled:
            self._end(run, f"the model's {min(spoiled)!r} is not finite", run.iteration)
        elif run.model is None:
            groups = [group for optimizer in optimizers for group in optimizer.param_groups]
            if any(_shard_of(weight).isnan().any() for group in groups for weight in group["params"]):
                self._end(run, "a weight is nan", run.iteration)

    @hookimpl
    def on_epoch_end(self, run: Run) -> None:
        self.on_save_check(run, run.optimizers)  # a save may follow the run

    def _end(self, run: Run, finding: str, iteration: int) -> None:
        where = f" on rank {run.rank}" if run.world_size > 1 else ""
        reason = f"{finding} at iteration {iteration}{where}"
        run.stop(reason, save=run.kind != "fit")
        if self._action == "fail":
            raise FloatingPointError(reason)


def _non_finite_weights(model: Any) -> set[str]:
    """Of the trained parameters and the running statistics."""
    if model is None:
        return set()
    import torch

    weights = {name: one for name, one in model.named_parameters() if one.requires_grad}
    weights |= {name: one for name, one in model.named_buffers() if ".running_" in f".{name}"}
    ready = {
        name: one for name, one in weights.items() if not (torch.nn.parameter.is_lazy(one) or one.is_meta)
    }
    return {name for name, weight in ready.items() if not _shard_of(weight).isfinite().all()}


def _shard_of(weight: Any) -> Any:
    """The whole of a sharded weight would need all ranks."""
    return weight.to_local() if hasattr(weight, "to_local") else weight
