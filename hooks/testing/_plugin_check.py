"""Puts a plugin through what real training will do to it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import math
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainhooks import ConfigError, Hooks, Loop

from ._model import give_model, make_batch, step
from ._report import Finding, describe, run_scenarios

_PARAMS = {"lr": 0.1, "model": {"name": "tiny", "widths": [4, 2]}, "warm_start": None}
_THREAD_GRACE_SECONDS = 2.0
_ACTING = ("on_gradients", "on_update", "on_batch_start", "on_batch", "on_eval_start", "on_eval_end")


def check_plugin(factory: Callable[[], object]) -> None:
    """Raise `AssertionError`, in plain words, if the plugins that `factory()` makes break the contract.

    The runs log `loss` for each batch, and `loss` and `accuracy` at stage `val` for each epoch. If torch
    is installed, a plugin that requires a model, or hears gradients, updates or batches, gets a small one.
    """
    if not callable(factory):
        raise ConfigError(
            "check_plugin takes a class or a function that makes the plugin, not an instance or a name"
        )
    scenarios = {
        "a normal run": _normal_run,
        "a run whose training step fails": _failed_run,
        "a run whose evaluation fails": _failed_evaluation,
        "a run that is stopped before any batch": _stopped_run,
        "a resumed run": _resumed_run,
        "a second run and a test run": _later_runs,
        "a run on rank 1": _other_rank,
        "a run with NaN and infinite metrics": _non_finite_run,
        "saving before a run": _saved_before_a_run,
        "pickling": _pickling,
    }
    subject = _Subject(factory)
    name = getattr(factory, "__name__", "<lambda>")
    run_scenarios(
        "The plugin" if name == "<lambda>" else name,
        {title: functools.partial(scenario, subject) for title, scenario in scenarios.items()},
    )


class _StepFailed(Exception):
    pass


@dataclasses.dataclass
class _Subject:
    """Makes new instances of the plugin under test, and runs them."""

    factory: Callable[[], object]

    def new(self) -> Hooks:
        return Hooks([self.factory()], params=_PARAMS, strict=True, environment=False)

    @functools.cached_property
    def needs_model(self) -> bool:
        loop = self.new().loop()
        if any(map(loop.hears, _ACTING)):
            return True
        try:
            with loop:
                return False
        except Exception as error:  # the scenarios report any other
            return isinstance(error, ConfigError)

    @contextlib.contextmanager
    def running(self, hooks: Hooks, *args: Any, weights: Any = None, **kwargs: Any) -> Iterator[Loop]:
        loop = hooks.loop(*args, **kwargs)
        if self.needs_model and importlib.util.find_spec("torch"):
            give_model(loop, weights)
        with contextlib.suppress(_StepFailed), loop:
            yield loop
        for stats in hooks.stats().values():
            if stats.failures:
                raise Finding(f"it raised in {stats.last_error}")


def _train(loop: Loop, epochs: int = 2, loss: float = 1.0) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for epoch in loop.epochs(epochs):
            batches = [make_batch(loop, number) for number in range(3)]
            for batch in loop.iterations(batches):
                step(loop, batch, loss)
                loop.log_metrics({"loss": loss / (loop.run.iteration + 1)})
                loop.should_save()
            with loop.evaluation("val") as evaluation:
                list(evaluation.batches(batches))
                loop.log_metrics({"loss": loss / epoch, "accuracy": 1 - 0.5 / epoch}, stage="val")
            checkpoint = Path(folder, f"epoch-{epoch}.pt")
            checkpoint.write_bytes(b"weights")
            loop.log_checkpoint(checkpoint)


def _normal_run(subject: _Subject) -> None:
    before = set(threading.enumerate())
    hooks = subject.new()
    started = set(threading.enumerate()) - before
    if started:
        raise Finding(f"its constructor started the thread {started.pop().name!r}; do that in on_run_start")
    with subject.running(hooks) as loop:
        _train(loop)
    deadline = time.monotonic() + _THREAD_GRACE_SECONDS
    for thread in set(threading.enumerate()) - before:
        thread.join(max(deadline - time.monotonic(), 0))
        if thread.is_alive():
            raise Finding(f"it left the thread {thread.name!r} running; end it in on_run_end")


def _failed_run(subject: _Subject) -> None:
    with subject.running(subject.new()) as loop:
        for _ in loop.iterations(range(3)):
            raise _StepFailed("out of memory")


def _failed_evaluation(subject: _Subject) -> None:
    if subject.needs_model:
        with subject.running(subject.new()) as loop:
            _train(loop, epochs=1)
            with loop.evaluation("val"):
                raise _StepFailed("out of memory")


def _stopped_run(subject: _Subject) -> None:
    with subject.running(subject.new()) as loop:
        loop.run.stop("asked by the check")
        _train(loop)


def _resumed_run(subject: _Subject) -> None:
    first = subject.new()
    with subject.running(first) as loop:
        fresh = _comparable(first.state_dict()["plugins"])
        _train(loop)
        saved = first.state_dict()
        weights = loop.run.model and copy.deepcopy(loop.run.model.state_dict())
    second = subject.new()
    second.load_state_dict(saved)
    restored = second.state_dict()
    if _comparable(restored) != _comparable(saved):
        raise Finding(
            f"load_state_dict did not restore what state_dict saved: {saved['plugins']} came back as "
            f"{restored['plugins']}"
        )
    with subject.running(second, weights=weights) as loop:
        if _comparable(second.state_dict()["plugins"]) == fresh != _comparable(saved["plugins"]):
            raise Finding("on_run_start wiped the state that was restored; reset it only if not run.resumed")
        _train(loop, epochs=3)


def _comparable(state: Any) -> Any:
    """Tensors have no plain `==`, and NaN is not equal to itself."""
    state = state.tolist() if hasattr(state, "tolist") else state
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [_comparable(value) for value in state]
    return "NaN" if state != state else state


def _later_runs(subject: _Subject) -> None:
    hooks = subject.new()
    for _ in range(2):
        with subject.running(hooks) as loop:
            _train(loop)
    with subject.running(hooks, "test") as loop, loop.evaluation("test"):
        loop.log_metrics({"f1": 0.5}, stage="test")


def _other_rank(subject: _Subject) -> None:
    hooks = subject.new()
    with subject.running(hooks, rank=1, world_size=2) as loop:
        _train(loop)
        hooks.state_dict()  # frameworks gather state on every rank


def _saved_before_a_run(subject: _Subject) -> None:
    subject.new().state_dict()  # as torch.distributed.checkpoint does before it loads


def _non_finite_run(subject: _Subject) -> None:
    for loss in (math.nan, math.inf):
        # This is how a guard fails a run on purpose.
        with contextlib.suppress(FloatingPointError), subject.running(subject.new()) as loop:
            _train(loop, loss=loss)


def _pickling(subject: _Subject) -> None:
    hooks = subject.new()
    for when, fix in (
        ("before", "open resources in on_run_start"),
        ("after", "let go of them in on_run_end"),
    ):
        try:
            hooks = pickle.loads(pickle.dumps(hooks))
        except Exception as error:
            raise Finding(
                f"it does not pickle {when} a run ({describe(error)}). Define it at the top of a module, "
                f"keep files and connections out of it outside a run: {fix}"
            ) from error
        with subject.running(hooks) as loop:
            _train(loop)
