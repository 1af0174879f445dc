"""Keeps the losses that are not delivered on their device, until something else is read from there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .queue import EventQueue

MAX_HELD = 1_000


class UnloggedLosses:
    def __init__(self, queue: EventQueue) -> None:
        self._queue = queue
        self.heard = queue.hears("on_unlogged_losses")
        self.shown = queue.hears("on_batch_losses")
        self.held: list[tuple[int, dict[str, Any]]] = []

    def show(self, metrics: Mapping[str, Any], iteration: int) -> None:
        losses = _losses_in(metrics)
        if losses and self._queue.idle:
            self._queue.deliver_at(iteration, "on_batch_losses", losses)

    def hold(self, metrics: Mapping[str, Any], iteration: int) -> None:
        losses = _losses_in(metrics)
        if losses:
            self.held.append((iteration, losses))
        if len(self.held) >= MAX_HELD:
            self.release({})

    def release(self, metrics: Mapping[str, Any]) -> Mapping[str, float]:
        """Deliver the held losses. Returns `metrics` as numbers, which come over in the same transfer."""
        held = self.held
        self.held = []
        *converted, numbers = self._queue.convert_batch.together([*(losses for _, losses in held), metrics])
        for (iteration, _), values in zip(held, converted, strict=True):
            if values:
                self._queue.deliver("on_unlogged_losses", values, iteration)
        return numbers


def _losses_in(metrics: Mapping[str, Any]) -> dict[str, Any]:
    # Copied, since a compiled step writes its next loss into the same tensor.
    return {
        name: value.detach().clone() if hasattr(value, "detach") else value
        for name, value in metrics.items()
        if str(name).endswith("loss")
    }
