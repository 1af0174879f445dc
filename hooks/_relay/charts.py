"""`Charts`: what the helper side of every tracker shares. Names, the x axis, batches and refusals."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from .._runtime.run import Run
from .._values.errors import ConfigError
from .._values.logging import get_logger
from ..specs import Scope, Status, hookimpl

# After this many refusals in a row, a name's refused batches are dropped whole: searching costs requests.
MAX_REFUSALS = 20

log = get_logger("trainhooks")


class Charts:
    """A base for a relay's plugin, which is told what to show under which name and at which step.

    Override `add_metrics` and `add_artifact`. They only collect, as in an `outbox`; `flush` sends.

    Args:
        stage_prefix: Whether a name is `stage/name`, or stays as it was logged.
        axis: Whether charts count batches (`iteration`) or updates (`step`).
    """

    class Moment(NamedTuple):
        """Where a value goes on a chart."""

        step: int
        epoch: int
        time: float

        @property
        def label(self) -> str:
            """For a file's name. It sorts by step, and keeps two events of one step apart."""
            return f"step-{self.step:07d}-{round(self.time * 1e6):x}"

    def __init__(
        self, *, stage_prefix: bool = True, axis: Literal["iteration", "step"] = "iteration"
    ) -> None:
        if not isinstance(stage_prefix, bool):
            raise ConfigError(f"'stage_prefix' must be true or false, not {stage_prefix!r}")
        if axis not in ("iteration", "step"):
            raise ConfigError(f"'axis' must be 'iteration' or 'step', not {axis!r}")
        self.stage_prefix, self.axis = stage_prefix, axis
        self._stages: dict[str, str | None] = {}  # of each bare name; None once a collision is warned of
        self._held: dict[str, float] = {}
        self._held_at = Charts.Moment(0, 0, 0.0)
        self._updates = 0  # `run.step` before the batch in hand
        self._outboxes: list[Outbox] = []

    def add_metrics(self, metrics: Mapping[str, float], at: Charts.Moment, scope: Scope) -> None:
        """Take values under their final names."""

    def add_artifact(self, name: str, kind: str, path: str, at: Charts.Moment) -> None:
        """Take an image, a text, a table or a file under its final name."""

    def moment(self, run: Run) -> Charts.Moment:
        """Where the run stands on the axis."""
        return Charts.Moment(run.step if self.axis == "step" else run.iteration, run.epoch, run.time)

    def outbox(self, send: Callable[[list[Any]], str | None], size: int) -> Outbox:
        """A queue whose `add(name, item)` keeps an item until `flush` has passed it to `send`.

        `send` gets up to `size` items. It raises to be called again with the same ones, and returns the
        reason if the tracker refuses them for good. Then the refused items are found and left out.
        """
        self._outboxes.append(Outbox(send, size))
        return self._outboxes[-1]

    def flush(self) -> bool:
        """Empty the outboxes, in the order of their making. False while a step's values are held back."""
        for outbox in self._outboxes:
            outbox.flush()
        return not self._held

    @hookimpl
    def on_metrics(
        self, run: Run, metrics: Mapping[str, float], stage: str, scope: Scope, iteration: int, epoch: int
    ) -> None:
        named = {self._final_name(name, stage): value for name, value in metrics.items()}
        if self.axis == "iteration":
            self.add_metrics(named, Charts.Moment(iteration, epoch, run.time), scope)
        elif scope == "batch":
            # A later batch of the same update may replace them.
            self._held |= named
            self._held_at = Charts.Moment(self._updates + 1, epoch, run.time)
        else:
            self.add_metrics(named, self.moment(run), scope)

    @hookimpl
    def on_iteration_end(self, run: Run) -> None:
        if self._held and run.step > self._updates:
            self._release(self._held_at._replace(step=run.step))
        self._updates = run.step

    # What is left of an uneven accumulation is stepped after the epoch's last batch.
    on_epoch_start = on_epoch_end = on_iteration_end

    @hookimpl
    def on_artifact(self, run: Run, name: str, kind: str, path: str, stage: str) -> None:
        if os.path.isfile(path):
            self.add_artifact(self._final_name(name, stage), kind, path, self.moment(run))
        else:
            log.warning(f"the {kind} {name!r} is left out: its file is gone", path=path)

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        """Send the rest. Batches after the last update go to the step that they were meant for."""
        if self._held:
            self._release(self._held_at)
        self.flush()

    def _release(self, at: Charts.Moment) -> None:
        self.add_metrics(self._held, at, "batch")
        self._held = {}

    def _final_name(self, name: str, stage: str) -> str:
        if self.stage_prefix:
            return f"{stage}/{name}"
        first = self._stages.setdefault(name, stage)
        if first not in (stage, None):
            self._stages[name] = None
            log.warning(
                f"{name!r} is logged at the stages {first!r} and {stage!r}, which share one chart: "
                f"rename one, or set stage_prefix=True"
            )
        return name


class Outbox:
    """Items that wait for a flush. See `Charts.outbox`."""

    def __init__(self, send: Callable[[list[Any]], str | None], size: int) -> None:
        self._send, self._size = send, size
        self._waiting: list[tuple[str, Any]] = []
        self._batches: deque[list[tuple[str, Any]]] = deque()
        self._refusals: Counter[str] = Counter()  # in a row, for each name that was ever refused

    def add(self, name: str, item: Any) -> None:
        self._waiting.append((name, item))

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        # A name that was refused before travels alone, so that it holds up no other.
        groups: dict[str | None, list[tuple[str, Any]]] = {}
        for entry in waiting:
            groups.setdefault(entry[0] if entry[0] in self._refusals else None, []).append(entry)
        for group in groups.values():
            self._batches += (group[start : start + self._size] for start in range(0, len(group), self._size))
        while self._batches:
            batch = self._batches[0]
            reason = self._send([item for _, item in batch])
            self._batches.popleft()
            if reason is not None:
                self._batches.extendleft(reversed(self._split(batch, reason)))
            elif batch[0][0] in self._refusals:
                self._refusals[batch[0][0]] = 0

    def _split(self, batch: list[tuple[str, Any]], reason: str) -> list[list[tuple[str, Any]]]:
        """The halves of a refused batch: by name, and then by position. None once the culprit is found."""
        names = list(dict.fromkeys(name for name, _ in batch))
        if len(names) > 1:
            first = set(names[: len(names) // 2])
            return [[entry for entry in batch if (entry[0] in first) is wanted] for wanted in (True, False)]
        (name,) = names
        if len(batch) > 1 and self._refusals[name] < MAX_REFUSALS:
            return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        if name not in self._refusals:
            log.warning(f"{name!r} was refused ({reason}). What is refused stays in the journal only")
        self._refusals[name] += len(batch)
        return []
