"""`Charts`: tells the helper side of a tracker what to show, under which name and at which step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

from .._runtime.run import Run
from ..specs import Scope, Status, hookimpl
from ..support import checked
from .names import choose_chart
from .outbox import Outbox
from .past import Line, Past


class Charts:
    """A base for a relay's plugin, which is told what to show under which name and at which step.

    Override `add_metrics` and `add_artifact`. They only collect, as in an `outbox`; `flush` sends.

    Args:
        stage_prefix: Whether a name is `stage/name`, or stays as it was logged.
        axis: Whether charts count batches (`iteration`) or updates (`step`).
        rewind: After a resume from behind the last logged point, `keep` the tracker's run, or `fork` a new
            one, which hears the surviving line first. `auto` forks only if the repeated values differ.
    """

    # Set by a tracker that can clear its run. It hears the surviving line again, in place of a fork.
    rewrites = False
    # True from the start until the surviving line has been heard.
    is_catching_up = False

    class Moment(NamedTuple):
        """Where a value goes on a chart."""

        step: int
        epoch: int
        time: float

        @property
        def label(self) -> str:
            """For a file's name. It sorts by step, and keeps two events of one step apart."""
            return f"step-{self.step:07d}-{round(self.time * 1e6):x}"

    @checked
    def __init__(
        self,
        *,
        stage_prefix: bool = True,
        axis: Literal["iteration", "step"] = "iteration",
        rewind: Literal["auto", "keep", "fork"] = "auto",
    ) -> None:
        self.stage_prefix = stage_prefix
        self.axis = axis
        self.rewind = rewind
        self._past: Past | None = None  # known in a helper only
        self._chart_owners: dict[str, list[str]] = {}
        self._chart_names: dict[
            tuple[str, ...], list[str]
        ] = {}  # by the kind, the stage and an event's names
        self._held: dict[str, float] = {}
        self._held_at = Charts.Moment(0, 0, 0.0)
        self._updates = 0  # `run.step` before the batch in hand
        self._outboxes: list[Outbox] = []
        self._slow_outboxes: list[Outbox] = []  # the helper empties each on a thread of its own

    def line(self, job: str) -> Line:
        """Where the run belongs, as told by the job's journals that lie beside its own."""
        return self._past.line(job) if self._past else Line(job)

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
        self._outboxes.append(Outbox(send, size, self.refusal))
        return self._outboxes[-1]

    def refusal(self, error: Exception) -> str | None:
        """The reason, if this error of an outbox's `send` means that the tracker refuses the items."""
        return None

    def flush(self) -> bool:
        """Empty the outboxes, in the order of their making. False while a step's values are held back."""
        for outbox in self._outboxes:
            outbox.flush()
        return not self._held

    @hookimpl
    def on_metrics(
        self, run: Run, metrics: Mapping[str, float], stage: str, scope: Scope, iteration: int, epoch: int
    ) -> None:
        named = dict(zip(self._charts_of("metric", stage, metrics, iteration), metrics.values(), strict=True))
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
    on_epoch_start = on_iteration_end
    on_epoch_end = on_iteration_end

    @hookimpl
    def on_artifact(self, run: Run, name: str, kind: str, path: str, stage: str) -> None:
        (chart,) = self._charts_of(kind, stage, [name], run.iteration)
        self.add_artifact(chart, kind, path, self.moment(run))

    @hookimpl
    def on_run_end(self, run: Run, status: Status, error: BaseException | None) -> None:
        """Send the rest. Batches after the last update go to their step, unless a resume will finish it."""
        if self._held and (status != "interrupted" or run.step > self._updates):
            self._release(self._held_at)
        self.flush()

    def _follow(self, past: Past) -> None:
        self._past = past
        self._chart_owners = past.delivery.charts

    def _release(self, at: Charts.Moment) -> None:
        self.add_metrics(self._held, at, "batch")
        self._held = {}

    def _charts_of(self, kind: str, stage: str, names: Collection[str], iteration: int) -> list[str]:
        event = kind, stage, *names
        if event not in self._chart_names:
            if len(self._chart_names) > 256:  # names that come in ever new company must not fill the memory
                self._chart_names.clear()
            self._chart_names[event] = self._choose_charts(kind, stage, names, iteration)
        return self._chart_names[event]

    def _choose_charts(self, kind: str, stage: str, names: Collection[str], iteration: int) -> list[str]:
        past = self._past
        if past and past.delivery.old_names:
            return [f"{stage}/{name}" if self.stage_prefix else name for name in names]
        written = past.names_ahead(iteration) if past else set()
        written.update((stage, name) for name in names)
        owners = self._chart_owners
        return [
            choose_chart([stage, name, kind], owners, written, prefix=self.stage_prefix) for name in names
        ]
