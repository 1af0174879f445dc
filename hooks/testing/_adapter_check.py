"""Holds an adapter's events against those of a plain loop doing the same work."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import zip_longest

from trainhooks import Hooks, Run
from trainhooks.specs import EVENTS

from ._recorder import Event, Recorder
from ._report import Finding, run_scenarios


class Job:
    """The work that `check_adapter` asks for: `epochs` passes over `batches`, validating after each."""

    def __init__(self) -> None:
        self.epochs = 2
        self.batches = [0, 1, 2]
        self._steps = 0
        self._errors: dict[str, BaseException] = {}

    def step(self, batch: int) -> float:
        """Call this once in each training step, and let its result be the loss. It may raise."""
        if self._steps == 4 and "step" in self._errors:
            raise self._errors["step"]
        self._steps += 1
        return 8.0 - self._steps

    def validate(self) -> dict[str, float]:
        """Call this once after each epoch, and report its result at stage `val`. It may raise."""
        if "validate" in self._errors:
            raise self._errors["validate"]
        return {"accuracy": self._steps / 8}


Train = Callable[[Hooks, Job], object]


def check_adapter(train: Train) -> None:
    """Raise `AssertionError`, in plain words, if an adapter's events differ from a plain loop's.

    `train(hooks, job)` must build a trainer for the `Job`, attach the adapter with `hooks`, and train.
    Batches, evaluations and updates are checked if the adapter reports any of their kind.
    """
    compare = functools.partial(functools.partial, _compare, train)
    run_scenarios(
        "The adapter",
        {
            "a normal run": compare(),
            "a run with log_every=2": compare(log_every=2),
            "a second run with the same hooks": compare(runs=2),
            "a stop from on_run_start": compare(stop_at=("run_start", 0)),
            "a stop from on_epoch_start": compare(stop_at=("epoch_start", 3)),
            "a stop from on_iteration_end": compare(stop_at=("iteration_end", 4)),
            "a stop from on_epoch_end": compare(stop_at=("epoch_end", 3)),
            "a failing step": compare(error=("step", ArithmeticError)),
            "a failing validation": compare(error=("validate", ArithmeticError)),
            "a run with live events": compare(live=True),
            "a failing validation with live events": compare(live=True, error=("validate", ArithmeticError)),
            "a skipped update": functools.partial(_skipped_update, train),
            "Ctrl-C": compare(error=("step", KeyboardInterrupt)),
        },
    )


class _Stopper:
    def __init__(self, event: str, iteration: int) -> None:
        self.moment = event, iteration

    def reach(self, event: str, run: Run) -> None:
        if (event, run.iteration) == self.moment:
            run.stop("asked by the check")


for _event in ("run_start", "epoch_start", "iteration_end", "epoch_end"):
    setattr(_Stopper, f"on_{_event}", EVENTS[_event].method(_Stopper.reach, ["run"]))


def _plain_loop(hooks: Hooks, job: Job) -> None:
    with hooks.loop() as loop:
        for _ in loop.epochs(job.epochs):
            for batch in loop.iterations(job.batches):
                loop.log_metrics({"loss": job.step(batch)})
            if not loop.should_stop():
                with loop.evaluation("val"):
                    loop.log_metrics(job.validate(), stage="val")


def _compare(
    train: Train,
    *,
    log_every: int = 1,
    runs: int = 1,
    live: bool = False,
    stop_at: tuple[str, int] = ("", 0),
    error: tuple[str, type[BaseException]] | None = None,
) -> None:
    def observe(trainer: Train) -> list[str]:
        recorder = Recorder(live=live)
        hooks = Hooks([_Stopper(*stop_at), recorder], log_every=log_every, environment=False)
        for _ in range(runs):
            job = Job()
            if error:
                job._errors[error[0]] = error[1]("raised by the check")
            _train_once(trainer, hooks, job)
        try:
            recorder.check()
        except AssertionError as fault:
            raise Finding(str(fault)) from None
        # Frameworks differ on whether they validate an epoch that a stop cut short.
        lines = [_essence(event, skip_validation=bool(stop_at[0])) for event in recorder.events]
        return [*filter(None, lines), f"{job._steps} training steps ran"]

    model, lines = observe(_plain_loop), observe(train)
    for kind in (" batch train ", " eval_"):
        if not any(kind in line for line in lines):
            model = [line for line in model if kind not in line]
    for expected, found in zip_longest(model, lines, fillvalue="nothing"):
        if expected != found:
            raise Finding(f"expected `{expected}`, but got `{found}`")


class _Skipper:
    """Skips the second step, and notes the weights as each step finds and leaves them."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, int]] = []
        self.weights: dict[tuple[str, int], object] = {}

    def note(self, event: str, run: Run, step: int) -> None:
        self.calls.append((event, step))
        self.weights[event, step] = run.model and repr([one.tolist() for one in run.model.parameters()])
        if (event, step) == ("gradients", 2):
            run.skip_update()


for _event in ("gradients", "update"):
    setattr(_Skipper, f"on_{_event}", EVENTS[_event].method(_Skipper.note, ["run", "step"]))


def _skipped_update(train: Train) -> None:
    skipper = _Skipper()
    _train_once(train, Hooks([skipper], strict=True, environment=False), Job())
    steps = range(1, max((step for _, step in skipper.calls), default=0) + 1)
    expected = [
        (event, step) for step in steps for event in ("gradients", "update") if (event, step) != ("update", 2)
    ]
    if list(dict.fromkeys(skipper.calls)) != expected:
        raise Finding(f"expected the steps {expected}, but got {skipper.calls}")
    if len(steps) > 2 and skipper.weights["gradients", 2] != skipper.weights["gradients", 3]:
        raise Finding("the weights changed in an update that a plugin skipped")


def _train_once(train: Train, hooks: Hooks, job: Job) -> None:
    planted = next(iter(job._errors.values()), None)
    try:
        train(hooks, job)
    except BaseException as arrived:
        # A framework may answer Ctrl-C with an exit of its own.
        if arrived is not planted and not (
            isinstance(arrived, SystemExit) and arrived.__context__ is planted
        ):
            raise
    else:
        if planted is not None:
            raise Finding(f"the job's {type(planted).__name__} was swallowed; it must reach the caller")


def _essence(event: Event, *, skip_validation: bool) -> str | None:
    """An event without what a framework may add of its own: params, checkpoints and more metrics."""
    if event.name in ("params", "checkpoint", "artifact", "gradients", "update"):
        return None
    if event.name == "batch" and event.details["stage"] != "train":  # the job's validation has no data
        return None
    if event.name != "metrics":
        return str(event)
    validating = event.details["stage"] != "train"
    name, metrics = "accuracy" if validating else "loss", event.details["metrics"]
    if name not in metrics or (validating and skip_validation):
        return None
    return str(
        Event("metrics", event.iteration, event.epoch, {**event.details, "metrics": {name: metrics[name]}})
    )
