"""Follows the optimizers: counts their steps, announces gradients and updates, and skips an update."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._values.errors import ConfigError
from .._values.logging import WarnOnce, get_logger
from .agreement import agree
from .parts import HOW_TO_NAME, refuse_copies
from .queue import EventQueue
from .snapshots import GradientSample, RunningStatistics, UnseenUpdates
from .state import RunState, weakly
from .wrappers import layers_of, parameters_of, unwrap_optimizer

log = get_logger("trainhooks")

_Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass
class _Update:
    """One optimizer's update, from its gradients to the end of its step."""

    iteration: int
    unscaled: bool = False
    announced: bool = False
    skipped: bool = False
    depth: int = 0  # a subclass's step may call its base's, which runs the hooks again
    hidden: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)


class Updates:
    """Announces gradients at the first sign that they are complete: the loop's word, a clip, or the step."""

    def __init__(self, state: RunState, queue: EventQueue) -> None:
        self._state = state
        self._queue = queue
        self._gradients_heard = queue.hears("on_gradients")
        self._updates_heard = queue.hears("on_update")
        self.heard = self._gradients_heard or self._updates_heard
        self._warn_once = WarnOnce(log)
        self._undo = contextlib.ExitStack()
        self.close()

    def close(self) -> None:
        self._undo.close()
        self._optimizers: Sequence[Any] = ()
        self._in_hand: dict[Any, _Update] = {}
        self._samples: dict[Any, GradientSample] = {}
        self._statistics = RunningStatistics(None)
        self._unseen: UnseenUpdates | None = None
        self._is_in_backward = False

    def watch(self) -> None:
        """Follow a fit's optimizers from now on, and no longer any others."""
        self.close()
        state = self._state
        if state.kind != "fit":
            return
        self._optimizers = state.optimizers
        if not self._optimizers:
            if self.heard:
                log.warning(f"on_gradients and on_update will not fire without the optimizers: {HOW_TO_NAME}")
            return
        torch = sys.modules["torch"]
        untraced = torch.compiler.disable  # the step may be compiled
        for optimizer in self._optimizers:
            self._undo.enter_context(optimizer.register_step_pre_hook(untraced(self._before_step)))
            if self.heard:
                self._undo.enter_context(optimizer.register_step_post_hook(untraced(self._after_step)))
        # None of these has hooks. At an overflow, a scaler does not call the optimizer.
        scalers = type(state.scaler()) if state.scaler() else torch.amp.GradScaler
        calls: list[tuple[Any, str, Any]] = [(scalers, "step", self._scaled_step)]
        if self.heard:
            self._unseen = UnseenUpdates(self._optimizers)
            # The pass itself stays open to the compiler.
            around = functools.partial(
                self._backward, untraced(self._before_backward), untraced(self._after_backward)
            )
            self._undo.enter_context(_intercepting(torch.autograd, "backward", around))
        if self._gradients_heard:
            refuse_copies(state, "a plugin with on_gradients")
            self._samples = {one: GradientSample(one, state.gradients_required) for one in self._optimizers}
            self._statistics = RunningStatistics(state.model())
            calls.append((scalers, "unscale_", self._unscale))
            # Private, but each of torch's ways to clip begins with it, however the user has imported them.
            calls.append((torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype", self._before_clip))
        for owner, name, handler in calls:
            self._undo.enter_context(_intercepting(owner, name, untraced(handler)))

    def gradients_ready(self, optimizer: Any = None) -> None:
        optimizers = self._optimizers if optimizer is None else [unwrap_optimizer(optimizer)]
        for one in optimizers:
            if one not in self._optimizers:
                raise ConfigError("gradients_ready was given an optimizer that is not one of the run's")
            if self._is_unscaled(one):
                self._announce(one, is_declared=True)

    def _update_of(self, optimizer: Any) -> _Update:
        update = self._in_hand.get(optimizer)
        if update is None or update.iteration != self._state.in_hand:  # the last may never have been stepped
            update = _Update(self._state.in_hand)
            self._in_hand[optimizer] = update
        return update

    def _is_unscaled(self, optimizer: Any) -> bool:
        return self._state.scaler() is None or self._update_of(optimizer).unscaled

    def _announce(self, optimizer: Any, *, is_declared: bool = False) -> _Update:
        state = self._state
        state.count_step()
        update = self._update_of(optimizer)
        if not self._gradients_heard or update.announced or not self._queue.idle:
            return update
        update.announced = True
        state.gradients_changed = not is_declared and self._samples[optimizer].has_changed()
        if state.gradients_changed:
            self._warn_once(
                "plugins see gradients that were changed after backward(), and may be clipped: "
                "call gradients_ready() where they are complete and not clipped yet"
            )
        state.skip = False
        try:
            self._queue.deliver_at(update.iteration, "on_gradients", optimizer, state.step)
            agree(state, self._queue.failures)
            update.skipped = bool(state.skip)
        finally:
            state.skip = None
        return update

    # torch's calls

    def _backward(
        self, before: Any, after: Any, backward: Callable[..., None], /, *args: Any, **kwargs: Any
    ) -> None:
        is_of_use = self._unseen or self._state.gradients_required
        # Activation checkpointing may call it again from inside.
        if not is_of_use or self._is_in_backward:
            return backward(*args, **kwargs)
        before()
        try:
            return backward(*args, **kwargs)
        finally:
            after()

    def _before_backward(self) -> None:
        if self._unseen:
            self._unseen.refuse_any(self._state.in_hand)
        for sample in self._samples.values():
            sample.before_backward()
        self._is_in_backward = True

    def _after_backward(self) -> None:
        self._is_in_backward = False
        for sample in self._samples.values():
            sample.take()

    def _before_clip(self, group: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        clipped = set(map(id, lists[0]))
        for optimizer in self._optimizers if self._queue.idle else ():
            if self._is_unscaled(optimizer) and any(
                id(one.grad) in clipped for one in parameters_of(optimizer)
            ):
                counts = (state.step, state.counted_update)
                self._announce(optimizer)
                self._samples[optimizer].is_clipped = True
                state.step, state.counted_update = counts  # only a step shows that the batch has one
        return group(lists, *args, **kwargs)

    def _unscale(self, unscale: Callable[..., None], scaler: Any, given: Any) -> None:
        optimizer = self._scaled_by(scaler, given)
        if optimizer is None:
            return unscale(scaler, given)
        with self._samples[optimizer].allowing_change():
            unscale(scaler, given)
        self._update_of(optimizer).unscaled = True
        return None

    def _scaled_step(
        self, step: Callable[..., Any], scaler: Any, given: Any, *args: Any, **kwargs: Any
    ) -> Any:
        optimizer = self._scaled_by(scaler, given)
        if optimizer is None:
            return step(scaler, given, *args, **kwargs)
        if self._gradients_heard and not self._update_of(optimizer).unscaled:
            scaler.unscale_(given)  # it remembers the object, so this must be the user's wrapper
        self._announce(optimizer)
        try:
            return step(scaler, given, *args, **kwargs)
        finally:
            self._end_update(optimizer)

    def _scaled_by(self, scaler: Any, given: Any) -> Any:
        """The run's optimizer that is meant, if any. Its scaler is then known too."""
        optimizer = layers_of(given)[-1]
        if not (scaler.is_enabled() and optimizer in self._optimizers):
            return None
        self._state.scaler = weakly(scaler)
        return optimizer

    # An optimizer's step

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        self._state.count_step()
        if not self.heard:
            return None
        self._unseen = None
        self._update_of(optimizer).depth += 1
        if callable(kwargs.get("closure")):
            return args, {
                **kwargs,
                "closure": functools.partial(self._evaluate, optimizer, kwargs["closure"]),
            }
        if len(args) > 1 and callable(args[1]):  # the first is the optimizer
            return (args[0], functools.partial(self._evaluate, optimizer, args[1]), *args[2:]), kwargs
        self._hide_gradients_if_skipped(optimizer)
        return None

    def _evaluate(self, optimizer: Any, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._hide_gradients_if_skipped(optimizer)
        return loss

    def _hide_gradients_if_skipped(self, optimizer: Any) -> None:
        """An optimizer leaves a parameter without a gradient alone: no decay, no momentum, no new state."""
        update = self._announce(optimizer)
        for parameter in parameters_of(optimizer) if update.skipped else ():
            if parameter.grad is not None:
                update.hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        update = self._update_of(optimizer)
        update.depth -= 1
        if update.depth > 0:
            return
        self._end_update(optimizer)
        # A fused optimizer is called at an overflow too, with the scaler's verdict in `found_inf`.
        is_skipped = update.skipped or getattr(optimizer, "found_inf", False)
        if self._updates_heard and self._queue.idle and not is_skipped:
            self._queue.deliver_at(update.iteration, "on_update", optimizer, self._state.step)

    def _end_update(self, optimizer: Any) -> None:
        update = self._in_hand.pop(optimizer, None)
        if update and self._gradients_heard:
            for parameter, gradient in update.hidden:
                parameter.grad = gradient
            if update.skipped:
                self._statistics.put_back()
            self._statistics.take()
            self._samples[optimizer].forget()

    def __getstate__(self) -> dict[str, Any]:
        return {"_optimizers": (), "heard": False}  # a loader's spawned worker may be sent the whole trainer


@contextlib.contextmanager
def _intercepting(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Has `handler(original, ...)` take a function's calls. Runs in other threads may end in any order."""
    original = getattr(owner, name)
    handlers = [handler]

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return handlers[0](original, *args, **kwargs) if handlers else original(*args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        handlers.clear()
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)
