"""The hooks that a plugin may implement. An implementation names only the arguments it needs.

Events follow one grammar under every framework:

    run   := run_start (epoch | note)* run_end
    epoch := epoch_start (iteration_end | note)* epoch_end    a failure or interrupt omits epoch_end
    note  := params | metrics | checkpoint | artifact

`iteration` counts completed training batches from 1, across epochs and resumes. `epoch` counts from 1.

Live events carry the framework's own objects. They fall between the others, and reach no journal or relay.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import pluggy

if TYPE_CHECKING:
    from ._runtime.run import Run

__all__ = ["EVENTS", "ArtifactKind", "EventSpec", "Kind", "Scope", "Status", "hookimpl"]

ArtifactKind = Literal["image", "text", "table", "file"]
Kind = Literal["fit", "validate", "test"]
Scope = Literal["batch", "summary"]
Status = Literal["completed", "stopped", "interrupted", "failed"]

hookimpl = pluggy.HookimplMarker("trainhooks")
_hookspec = pluggy.HookspecMarker("trainhooks")


class EventSpec(NamedTuple):
    """One event as it is declared below. Dispatch, the journal, replay and the recorder follow from it."""

    name: str  # the hook's, without `on_`
    arguments: Mapping[str, str]  # each one's type as written, `run` first
    live: bool = False

    @property
    def hook(self) -> str:
        return f"on_{self.name}"

    def method(self, handler: Callable[..., object], arguments: Sequence[str] | None = None) -> Any:
        """A plugin's method for this event, which calls `handler(self, name, **arguments)`.

        It is for plugins that treat many events alike. Without `arguments`, it takes them all.
        """
        names = [name for name in self.arguments if arguments is None or name in arguments]
        # pluggy reads a method's arguments from its code, so they must be written out.
        source = (
            f"lambda self, {', '.join(names)}: handler(self, event, {', '.join(f'{n}={n}' for n in names)})"
        )
        return hookimpl(specname=self.hook)(eval(source, {"handler": handler, "event": self.name}))


EVENTS: dict[str, EventSpec] = {}


def _event(spec: Callable[..., None], *, live: bool = False) -> Callable[..., None]:
    name, parameters = spec.__name__.removeprefix("on_"), inspect.signature(spec).parameters.values()
    EVENTS[name] = EventSpec(name, {parameter.name: parameter.annotation for parameter in parameters}, live)
    return _hookspec(spec)


_live_event = functools.partial(_event, live=True)


@_event
def on_run_start(run: Run) -> None:
    """Once per `fit()`, `test()`, `engine.run()` or `hooks.loop()`, after saved state is restored.

    Open resources here. An error raised here fails the run.
    """


@_event
def on_params(run: Run, params: Mapping[str, Any]) -> None:
    """After the start, if there are any params, and again on each `log_params`.

    `params` is flat, read-only, plain data. Nested names are joined with `/` and secrets are masked.
    """


@_event
def on_epoch_start(run: Run, epoch: int) -> None:
    """Before a training epoch, also one entered halfway on resume."""


@_event
def on_metrics(
    run: Run, metrics: Mapping[str, float], stage: str, scope: Scope, iteration: int, epoch: int
) -> None:
    """With fresh values only, as a read-only mapping.

    `stage` is `train`, `val`, `test`, an evaluator's name, or `system` for what plugins measure.
    `scope` is `batch` for one training batch's values, which come before its `on_iteration_end`,
    and `summary` for all others.
    """


@_event
def on_iteration_end(run: Run, iteration: int, epoch: int) -> None:
    """After each training batch."""


@_event
def on_epoch_end(run: Run, epoch: int, iteration: int) -> None:
    """After the epoch's validation and all its metrics; also for an epoch cut short by a stop or a limit."""


@_event
def on_checkpoint(run: Run, path: str, iteration: int, epoch: int) -> None:
    """Once the checkpoint at `path` exists."""


@_event
def on_artifact(
    run: Run, name: str, kind: ArtifactKind, path: str, stage: str, iteration: int, epoch: int
) -> None:
    """Once the file of a logged image, text, table or file exists. Leave the file as it is."""


@_event
def on_run_end(run: Run, status: Status, error: BaseException | None) -> None:
    """Exactly once for every started plugin. Close resources here."""


@_live_event
def on_gradients(run: Run, optimizer: Any, step: int) -> None:
    """Once for each optimizer's update, when its gradients are accumulated, reduced and unscaled.

    They are not clipped yet. `step` is the number of this update, from 1. `run.skip_update()` works here.
    """


@_live_event
def on_update(run: Run, optimizer: Any, step: int) -> None:
    """After the weights have changed. Not for an update that a plugin or a GradScaler skipped."""


@_live_event
def on_batch_start(run: Run, batch: Any) -> None:
    """Before each training batch's step."""


@_live_event
def on_batch(run: Run, batch: Any, output: Any, stage: str, index: int) -> None:
    """After each batch of any stage, and in training before `on_iteration_end`. `output` may be `None`.

    `index` counts from 1 in its epoch or evaluation.
    """


@_live_event
def on_eval_start(run: Run, stage: str) -> None:
    """Before an evaluation's first batch."""


@_live_event
def on_eval_end(run: Run, stage: str) -> None:
    """After an evaluation's batches and its metrics. It follows every start, also after an error."""


@_live_event
def on_save_start(run: Run) -> None:
    """Before a framework saves the model or a checkpoint. A plain loop's own saves are not heard."""


@_live_event
def on_save_end(run: Run) -> None:
    """After that save. It follows every start, also after an error."""


@_live_event
def on_unlogged_losses(run: Run, losses: Mapping[str, float], iteration: int) -> None:
    """With the losses of a training batch that `on_metrics` did not get.

    It comes late, with the next metrics or before the next checkpoint, so as not to wait for the device.
    """


@_live_event
def on_batch_losses(run: Run, losses: Mapping[str, Any]) -> None:
    """With each training batch's losses as the step gave them, such as tensors, whatever `log_every` is."""


@_live_event
def on_save_check(run: Run, optimizers: Any) -> None:
    """Before a fit's checkpoint is saved. An error, or `run.stop(reason, save=False)`, prevents that.

    `optimizers` are the run's or, if none were named, the last one that made a step.
    """


@_live_event
def on_data_wait(run: Run, seconds: float) -> None:
    """After training has fetched one or more batches, with the time that this took."""


@_live_event
def on_agreement_start(run: Run) -> None:
    """With several ranks, just before they agree between batches. What is shared now goes along."""


@_live_event
def on_agreement_end(run: Run) -> None:
    """After that agreement, when `run.share` has every rank's news."""


@_hookspec(firstresult=True)
def read_dataset(source: Any, options: Mapping[str, Any]) -> Any:
    """Return a stream for `source`, or `None` if it is not this plugin's kind. The first stream wins.

    This is a request, not an event: it comes on every rank, and also outside a run.
    """
