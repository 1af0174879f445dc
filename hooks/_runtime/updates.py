"""Follows the optimizers: counts their steps, announces gradients and updates, and skips an update."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .._values.errors import ConfigError
from .._values.logging import get_logger
from .agreement import agree
from .parts import HOW_TO_NAME, unwrap_optimizer
from .queue import EventQueue
from .state import RunState

log = get_logger("trainhooks")

_Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass
class _Update:
    """One optimizer's update, from its gradients to the end of its step."""

    iteration: int
    announced: bool = False
    skipped: bool = False
    depth: int = 0  # a subclass's step may call its base's, which runs the hooks again
    hidden: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)


class Updates:
    def __init__(self, state: RunState, queue: EventQueue) -> None:
        self._state = state
        self._queue = queue
        self._gradients_heard, self._updates_heard = queue.hears("on_gradients"), queue.hears("on_update")
        self.heard = self._gradients_heard or self._updates_heard
        self._optimizers: Sequence[Any] = ()
        self._scaler: Any = None
        self._in_hand: dict[Any, _Update] = {}
        self._undo = contextlib.ExitStack()

    def close(self) -> None:
        self._undo.close()
        self._optimizers, self._scaler, self._in_hand = (), None, {}

    def watch(self) -> None:
        """Follow a fit's optimizers from now on, and no longer any others."""
        self.close()
        if self._state.kind != "fit":
            return
        self._optimizers = optimizers = self._state.optimizers
        self._scaler = scaler = self._state.scaler()
        if not optimizers:
            if self.heard:
                log.warning(f"on_gradients and on_update will not fire without the optimizers: {HOW_TO_NAME}")
            return
        untraced = sys.modules["torch"].compiler.disable  # the step may be compiled
        for optimizer in optimizers:
            self._undo.enter_context(optimizer.register_step_pre_hook(untraced(self._before_step)))
            if self.heard:
                self._undo.enter_context(optimizer.register_step_post_hook(untraced(self._after_step)))
        if scaler is not None:
            # At an overflow it does not call the optimizer, and it has no hooks of its own.
            self._undo.callback(_restore_step, scaler, vars(scaler).get("step"))
            scaler.step = functools.partial(self._scaled_step, scaler.step)

    def gradients_ready(self, optimizer: Any = None) -> None:
        if optimizer is not None and (optimizer := unwrap_optimizer(optimizer)) not in self._optimizers:
            raise ConfigError("gradients_ready was given an optimizer that is not among the run's optimizers")
        for one in self._optimizers if optimizer is None else [optimizer]:
            self._announce(one)

    def _update_of(self, optimizer: Any) -> _Update:
        update, iteration = self._in_hand.get(optimizer), self._state.count_step()
        if update is None or update.iteration != iteration:  # the last one may never have been stepped
            update = self._in_hand[optimizer] = _Update(iteration)
        return update

    def _announce(self, optimizer: Any) -> _Update:
        update = self._update_of(optimizer)
        if self._gradients_heard and not update.announced and self._queue.idle:
            update.announced = True
            self._unscale(optimizer)
            self._state.skip = False
            try:
                self._deliver("on_gradients", optimizer, update)
                agree(self._state, self._queue.failures)
                update.skipped = bool(self._state.skip)
            finally:
                self._state.skip = None
        return update

    def _deliver(self, hook: str, optimizer: Any, update: _Update) -> None:
        self._queue.deliver_at(update.iteration, hook, optimizer, self._state.step)

    def _unscale(self, optimizer: Any) -> None:
        if getattr(optimizer, "grad_scale", None) is not None:
            raise ConfigError("the gradients are still scaled: name the GradScaler too, with scaler=")
        if self._scaler is not None:
            try:
                self._scaler.unscale_(optimizer)
            except RuntimeError as error:  # it has no public way to ask
                if "already been called" not in str(error):
                    raise

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        if not self.heard:
            self._state.count_step()
            return None
        self._update_of(optimizer).depth += 1
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": functools.partial(self._evaluate, optimizer, closure)}
        if len(args) > 1 and callable(args[1]):  # the first is the optimizer
            return (args[0], functools.partial(self._evaluate, optimizer, args[1]), *args[2:]), kwargs
        self._obey(optimizer)
        return None

    def _evaluate(self, optimizer: Any, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._obey(optimizer)
        return loss

    def _obey(self, optimizer: Any) -> None:
        """An optimizer leaves a parameter without a gradient alone: no decay, no momentum, no new state."""
        update = self._announce(optimizer)
        for group in optimizer.param_groups if update.skipped else ():
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update.hidden.append((parameter, parameter.grad))
                    parameter.grad = None

    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        update = self._update_of(optimizer)
        update.depth -= 1
        if update.depth > 0:
            return
        del self._in_hand[optimizer]
        for parameter, gradient in update.hidden:
            parameter.grad = gradient
        # A fused optimizer is called at an overflow too, with the scaler's verdict in `found_inf`.
        if (
            self._updates_heard
            and self._queue.idle
            and not (update.skipped or getattr(optimizer, "found_inf", False))
        ):
            self._deliver("on_update", optimizer, update)

    def _scaled_step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer in self._optimizers:
            self._announce(optimizer)
        try:
            return step(optimizer, *args, **kwargs)
        finally:
            self._in_hand.pop(optimizer, None)

    def __getstate__(self) -> dict[str, Any]:
        return {"_optimizers": (), "_in_hand": {}}  # a scaler that is pickled in mid-run leads here


def _restore_step(scaler: Any, earlier: Any) -> None:
    del scaler.step
    if earlier is not None:
        scaler.step = earlier
