"""A plugin that keeps every event, and checks their order."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainhooks import Run
from trainhooks.specs import EVENTS

from ._report import describe

_LIVE = ("gradients", "update", "batch", "eval_start", "eval_end")
_COUNTERS = ("iteration", "epoch")


@dataclass(frozen=True)
class Event:
    """One call of a hook. `name` is the hook's without `on_`; `details` holds its other arguments."""

    name: str
    iteration: int
    epoch: int
    details: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        words = []
        for value in self.details.values():
            if isinstance(value, dict):
                words += [
                    f"{key}={item:.6g}" if type(item) is float else f"{key}={item}"
                    for key, item in value.items()
                ]
            elif value is not None:
                words.append(str(value))
        return " ".join([f"e{self.epoch} i{self.iteration}", self.name, *words])


class Recorder:
    """Keeps every event in `events`, and each run in `runs`.

    With `live` it also keeps gradients, updates, batches and evaluations, less the framework's objects.
    """

    def __init__(self, *, all_ranks: bool = False, live: bool = False) -> None:
        for name in () if live else _LIVE:
            setattr(self, f"_on_{name}", None)  # merely listening would change what the run does
        self.all_ranks = all_ranks
        self.events: list[Event] = []
        self.runs: list[Run] = []

    def trace(self) -> list[str]:
        """One line for each event, like `e1 i2 metrics train batch loss=0.5`, after a `check()`."""
        self.check()
        return [str(event) for event in self.events]

    def series(self, name: str, stage: str = "train") -> list[tuple[int, float]]:
        """One metric's `(iteration, value)` pairs."""
        found = [
            event for event in self.events if event.name == "metrics" and event.details["stage"] == stage
        ]
        return [(e.iteration, e.details["metrics"][name]) for e in found if name in e.details["metrics"]]

    def check(self) -> None:
        """Raise `AssertionError` at the first event that breaks the grammar or the counting."""
        grammar = _Grammar()
        for index, event in enumerate(self.events):
            if fault := grammar.fault_in(event):
                context = "\n  ".join(str(earlier) for earlier in self.events[max(index - 5, 0) : index + 1])
                raise AssertionError(f"{fault}:\n  {context}")
        if grammar.in_run:
            raise AssertionError("the run never ended: on_run_end is missing")

    def _record(self, event: str, /, **arguments: Any) -> None:
        run = arguments.pop("run", None)
        iteration, epoch = (arguments.pop(n) if n in arguments else getattr(run, n) for n in _COUNTERS)
        if event == "run_start":
            self.runs.append(run)
            arguments["kind"] = run.kind
        # Mappings come last, since a line of the trace reads best that way.
        ordered = sorted(arguments.items(), key=lambda item: isinstance(item[1], Mapping))
        self.events.append(Event(event, iteration, epoch, {name: _kept(value) for name, value in ordered}))


def _kept(value: Any) -> Any:
    if isinstance(value, BaseException):  # it keeps every frame of its traceback alive
        return describe(value)
    return dict(value) if isinstance(value, Mapping) else value


for _event in EVENTS.values():
    _taken = [name for name, kind in _event.arguments.items() if kind != "Any"]
    if {*_COUNTERS} <= {*_taken}:  # then it has no need of `run`
        _taken.remove("run")
    if not _event.live or _event.name in _LIVE:
        setattr(Recorder, "_" * _event.live + _event.hook, _event.method(Recorder._record, _taken))


class _Grammar:
    def __init__(self) -> None:
        self.in_run = self.in_epoch = False
        self.evaluations: list[str] = []
        self.iteration = self.epoch = self.last_epoch_entered = 0

    def fault_in(self, event: Event) -> str | None:
        name = event.name
        if name == "run_start":
            fault = "a run started inside another" if self.in_run else None
            self.in_run, self.in_epoch = True, False
            self.iteration, self.epoch, self.last_epoch_entered = event.iteration, event.epoch, 0
            return fault
        if not self.in_run:
            return f"{name} came outside a run"
        if name == "eval_start":
            self.evaluations.append(event.details["stage"])
        elif name == "eval_end" and (
            not self.evaluations or self.evaluations.pop() != event.details["stage"]
        ):
            return "an evaluation ended that had not started"
        if name == "run_end":
            if self.evaluations:
                return "the run ended inside an evaluation"
            self.in_run = False
            clean = event.details["status"] in ("completed", "stopped")
            return "the run ended cleanly inside an epoch" if self.in_epoch and clean else None
        if name == "epoch_start":
            if self.in_epoch or event.epoch <= self.last_epoch_entered:
                return "an epoch started inside another, or its number did not go up"
            self.in_epoch, self.epoch, self.last_epoch_entered = True, event.epoch, event.epoch
        of_batch = name == "iteration_end" or event.details.get("scope") == "batch"
        if (of_batch or name == "epoch_end") and not self.in_epoch:
            return f"{name} came outside an epoch"
        # What a plugin emits in answer to a batch's metrics already carries that batch's number.
        expected = {self.iteration + 1} if of_batch else {self.iteration}
        if name not in ("epoch_start", "epoch_end") and not of_batch and self.in_epoch:
            expected.add(self.iteration + 1)
        if event.iteration not in expected or event.epoch != self.epoch:
            return f"{name} should carry iteration {min(expected)} and epoch {self.epoch}"
        self.iteration += name == "iteration_end"
        self.in_epoch &= name != "epoch_end"
        return None
