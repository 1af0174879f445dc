"""`Charts`: what the helper side of every tracker shares. Names, the x axis, and going back."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from .._runtime.run import Run
from .._values.errors import ConfigError
from .._values.logging import get_logger
from ..specs import Scope, Status, hookimpl
from .outbox import Outbox
from .past import Past

log = get_logger("trainhooks")


class Charts:
    """A base for a relay's plugin, which is told what to show under which name and at which step.

    Override `add_metrics` and `add_artifact`. They only collect, as in an `outbox`; `flush` sends.

    Args:
        stage_prefix: Whether a name is `stage/name`, or stays as it was logged.
        axis: Whether charts count batches (`iteration`) or updates (`step`).
        rewind: After a resume from behind the last logged point, `keep` the tracker's run, or `fork` a new
            one, which hears the surviving line first.
    """

    # Set by a tracker that can clear its run. It hears the surviving line again, in place of a fork.
    rewrites = False

    class Line(NamedTuple):
        """Where in the tracker a run belongs."""

        key: str  # of the tracker's run: the job, or 32 letters and digits after a fork
        supersedes: str | None = None  # the key to mark, if this run forks
        replaces: tuple[str, ...] = ()  # the ids of the runs whose points to clear, if this one rewrites
        stages_ahead: frozenset[str] = frozenset()  # for an evaluation: those charted beyond its point
        is_new: bool = True  # false if an earlier helper has delivered a part of this run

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
        self,
        *,
        stage_prefix: bool = True,
        axis: Literal["iteration", "step"] = "iteration",
        rewind: Literal["keep", "fork"] = "keep",
    ) -> None:
        if not isinstance(stage_prefix, bool):
            raise ConfigError(f"'stage_prefix' must be true or false, not {stage_prefix!r}")
        if axis not in ("iteration", "step"):
            raise ConfigError(f"'axis' must be 'iteration' or 'step', not {axis!r}")
        if rewind not in ("keep", "fork"):
            raise ConfigError(f"'rewind' must be 'keep' or 'fork', not {rewind!r}")
        self.stage_prefix, self.axis, self.rewind = stage_prefix, axis, rewind
        self._journal: str | None = None
        self._past, self._is_new = Past(None), True
        self._stages: dict[str, str | None] = {}  # of each bare name; None once a collision is warned of
        self._held: dict[str, float] = {}
        self._held_at = Charts.Moment(0, 0, 0.0)
        self._updates = 0  # `run.step` before the batch in hand
        self._outboxes: list[Outbox] = []

    @property
    def options(self) -> dict[str, Any]:
        """The arguments, for a relay's `options_for_helper`."""
        return {"stage_prefix": self.stage_prefix, "axis": self.axis, "rewind": self.rewind}

    def follow(self, journal: str | os.PathLike[str] | None, *, is_new: bool = True) -> None:
        """Name the run's journal. In a helper that is done for you, before `on_run_start`."""
        self._journal, self._is_new = None if journal is None else os.fspath(journal), is_new

    def line(self, job: str) -> Charts.Line:
        """Where the run belongs, as told by the job's journals that lie beside its own."""
        past = self._read_past()
        keys = [job, *(hashlib.sha256(f"{job} {fork}".encode()).hexdigest()[:32] for fork in past.forks)]
        return Charts.Line(
            keys[-1],
            keys[-2] if self._starts_over("fork") and past.forks else None,
            tuple(past.runs) if self._starts_over("rewrite") and past.is_whole else (),
            frozenset(past.stages_ahead),
            self._is_new,
        )

    def _earlier_events(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """What the helper delivers after `on_run_start`, ahead of the run's own events."""
        past = self._read_past()
        if self._starts_over("keep"):
            log.warning(
                "this run goes on from behind the last logged point, so its charts double back: "
                'set rewind="fork" to go on in a new run that holds only the surviving line'
            )
        elif self._starts_over("fork") or (self._starts_over("rewrite") and past.is_whole):
            if not past.is_whole:
                log.warning("the new run's charts start late: an earlier journal of the job is missing")
            yield from past.events()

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

    def _read_past(self) -> Past:
        if self._past.journal != self._journal:
            self._past = Past(self._journal)
        return self._past

    def _starts_over(self, rewind: str) -> bool:
        return ("rewrite" if self.rewrites else self.rewind) == rewind and self._is_new and self._past.rewound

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
