"""How a run goes on from the one before it, or from a checkpoint."""

from __future__ import annotations

from .._values.logging import get_logger
from .ranks import exchange
from .saved import Job, Standing
from .state import RunState

log = get_logger("trainhooks")


def resume_point(previous: RunState) -> Standing | None:
    """A checkpoint that was loaded, or else the middle of an epoch in which a plugin stopped the last run."""
    is_cut_short = previous.stopping and not previous.standing.epoch_finished
    return previous.standing if previous.loaded or is_cut_short else None


def take_up_counters(state: RunState, previous: RunState, iteration: int | None, epoch: int) -> bool:
    """`iteration` and `epoch` are the framework's own counts. Returns whether they go on from `previous`."""
    is_fit = state.kind == "fit"
    standing = previous.standing
    if iteration is None:
        goes_on = previous.loaded or not is_fit
    else:
        goes_on = iteration == standing.iteration and (not is_fit or resume_point(previous) is not None)
    if not goes_on:
        step = standing.step if iteration and iteration == standing.iteration else None
        standing = Standing(
            iteration or 0, epoch if iteration else 0, iteration or 0, True, step, standing.job
        )
    state.take_up(standing)
    state.resumed = (goes_on and previous.loaded) or (is_fit and standing.iteration > 0)
    # A validation may come between the load and the training.
    state.loaded = goes_on and previous.loaded and not is_fit
    return goes_on


def join_job(state: RunState) -> None:
    """A resume and an evaluation belong to the job before them. A fit under a new name starts another."""
    parent = state.standing.job
    if parent and (state.resumed or state.kind != "fit"):
        state.parent_id = parent.run_id
        if state.name in (None, parent.name) or state.kind != "fit":
            state.job_id = parent.job_id
            state.name = parent.name
    if state.shared:
        state.id, state.job_id, state.parent_id = exchange((state.id, state.job_id, state.parent_id))[0]
    if state.kind == "fit":
        state.standing = state.standing._replace(job=Job(state.job_id, state.id, state.name))
