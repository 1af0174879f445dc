"""Speed, totals, memory and time left, as metrics that reach every tracker."""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Mapping
from time import perf_counter
from typing import Any, NamedTuple

from trainhooks import Run, hookimpl, require_extra
from trainhooks.support import NonNegative, checked, version_of

__all__ = ["Monitor"]

_STATE_VERSION = 1
_TOPIC = "monitor"
_TOTALS = ("samples", "tokens")
# A checkpoint stands at the last update, which may be many accumulated batches back.
_ITERATIONS_KEPT = 1_024


class _Work(NamedTuple):
    """What one rank has done in this run."""

    samples: Any = 0
    tokens: Any = 0  # stays on its device until it is needed
    waiting: float = 0.0  # seconds, for data
    working: float = 0.0  # seconds, from each iteration's start to its gradients


class Monitor:
    """Logs speed, totals, memory and the slowest rank, at an interval and at each epoch's end.

    Args:
        interval: The seconds between reports.
    """

    all_ranks = True

    @checked
    def __init__(self, *, interval: NonNegative = 10.0) -> None:
        require_extra("monitor", "psutil")
        self._interval = interval
        self._earlier = dict.fromkeys(_TOTALS, 0)  # the totals before this run
        self._run: Run | None = None  # while it trains
        self._evaluations: list[float] = []  # when each open one began

    def state_dict(self) -> dict[str, Any]:
        run = self._run
        return {
            "version": _STATE_VERSION,
            **(self._totals(run, run.checkpoint_iteration) if run else self._earlier),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version_of(state, _STATE_VERSION, "monitor")
        if self._run is None:
            self._earlier = {name: state[name] for name in _TOTALS}

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        self._work = _Work()
        self._last_tick = perf_counter()
        if run.kind != "fit":
            return
        if not run.iteration:
            self._earlier = dict.fromkeys(_TOTALS, 0)
        self._history = {run.iteration: self._work}
        self._start = (perf_counter(), run.iteration)
        self._stopwatch = _Stopwatch(run.model if run.world_size > 1 else None)
        self._open_window(run, {})
        self._run = run
        gc.callbacks.append(self._time_collection)

    @hookimpl
    def on_epoch_start(self) -> None:
        self._last_tick = perf_counter()
        self._stopwatch.lap()

    @hookimpl(specname="on_data_wait")
    def _waited(self, seconds: float) -> None:
        samples, tokens, waiting, working = self._work
        self._work = _Work(samples, tokens, waiting + seconds, working)

    @hookimpl(specname="on_batch")
    def _count(self, batch: Any) -> None:
        if not self._evaluations:
            samples, tokens, *times = self._work
            self._work = _Work(samples + _samples_in(batch), tokens + _tokens_in(batch), *times)

    @hookimpl(specname="on_eval_start", tryfirst=True)
    def _pause(self) -> None:
        self._evaluations.append(perf_counter())

    @hookimpl(specname="on_eval_end", trylast=True)
    def _go_on(self) -> None:
        began = self._evaluations.pop()
        if not self._evaluations:
            self._last_tick += perf_counter() - began

    @hookimpl
    def on_iteration_end(self, run: Run) -> None:
        now = perf_counter()
        self._seconds += now - self._last_tick
        self._last_tick = now
        self._stopwatch.lap()
        self._history[run.iteration] = self._work
        self._history.pop(run.iteration - _ITERATIONS_KEPT, None)
        if self._seconds >= self._interval:
            self._ask_for_report(run)

    @hookimpl(specname="on_epoch_end")
    def _ask_for_report(self, run: Run) -> None:
        """With several ranks, a report waits for their next agreement."""
        self._is_due = run.rank == 0 and run.iteration > self._window_start
        if self._is_due and not run.share(_TOPIC):
            self._report(run, {0: self._own(run.iteration)})

    @hookimpl
    def on_agreement_start(self, run: Run) -> None:
        run.share(_TOPIC, tuple(self._own(run.iteration)))

    @hookimpl
    def on_agreement_end(self, run: Run) -> None:
        if self._is_due:
            self._report(run, _heard(run))

    @hookimpl
    def on_run_end(self, run: Run) -> None:
        if self._run:
            self._run = None
            gc.callbacks.remove(self._time_collection)
            self._stopwatch.close()
            self._earlier = self._totals(run, run.checkpoint_iteration)
            del self._stopwatch, self._history, self._work  # they may hold what lies on a device

    def _time_collection(self, phase: str, info: object) -> None:
        if phase == "start":
            self._collection_began = perf_counter()
        else:
            self._collecting += perf_counter() - self._collection_began

    def _own(self, iteration: int) -> _Work:
        work = self._history.get(iteration, self._work)
        return work._replace(tokens=int(work.tokens), working=self._stopwatch.read())

    def _totals(self, run: Run, iteration: int) -> dict[str, int]:
        """Exact after an agreement. Between two, each rank is taken to have had as much as this one."""
        ranks = _heard(run) or {run.rank: _Work()}
        since = _minus(self._own(iteration), ranks[run.rank])
        return {
            name: earlier + sum(getattr(work, name) + getattr(since, name) for work in ranks.values())
            for name, earlier in self._earlier.items()
        }

    def _open_window(self, run: Run, ranks: dict[int, _Work]) -> None:
        """A window is the training between two reports."""
        self._window_start = run.iteration
        self._reported = ranks
        self._seconds = 0.0  # less evaluations
        self._collecting = 0.0
        self._is_due = False

    def _report(self, run: Run, ranks: dict[int, _Work]) -> None:
        window = {rank: _minus(work, self._reported.get(rank, _Work())) for rank, work in ranks.items()}
        seconds = max(self._seconds, 1e-9)
        metrics = {"iterations_per_second": (run.iteration - self._window_start) / seconds}
        for name, total in self._totals(run, run.iteration).items():
            if total:
                metrics[name] = total
                metrics[f"{name}_per_second"] = sum(getattr(work, name) for work in window.values()) / seconds
        if window[0].waiting:
            metrics["data_wait_share"] = min(window[0].waiting / seconds, 1.0)
        if len(window) > 1:
            lag, rank = max(_slowest(window, "waiting"), _slowest(window, "working"))
            metrics |= {"slowest_rank": rank, "slowest_rank_lag": min(lag / seconds, 1.0)}
        if run.optimizers and "lr" in run.optimizers[0].param_groups[0]:
            metrics["learning_rate"] = run.optimizers[0].param_groups[0]["lr"]
        if run.total_iterations is not None:
            # At the whole run's pace, since evaluations and checkpoints are still to come too.
            began, first = self._start
            pace = (perf_counter() - began) / (run.iteration - first)
            metrics["seconds_left"] = max(run.total_iterations - run.iteration, 0) * pace
        metrics |= {"gc_seconds": self._collecting, **_memory()}
        self._open_window(run, ranks)
        run.log_metrics(metrics)


class _Stopwatch:
    """Adds up the time from each iteration's start to its gradients.

    Under DDP all ranks end a step together, so a slow one shows only in when its gradients are ready.
    """

    def __init__(self, model: Any) -> None:
        trained = [one for one in model.parameters() if one.requires_grad] if model is not None else []
        ends = trained[:1] + trained[1:][-1:]  # either may be unused
        self._device = ends[0].device if ends and ends[0].is_cuda else None
        self._handles = [one.register_post_accumulate_grad_hook(self._note_gradient) for one in ends]
        self._began = self._now()
        self._laps: dict[Any, Any] = {}  # from each start to its latest gradient
        self._seconds = 0.0

    def lap(self) -> None:
        self._began = self._now()

    def read(self) -> float:
        while self._laps:
            began, ended = self._laps.popitem()
            if self._device:
                ended.synchronize()
            self._seconds += began.elapsed_time(ended) / 1e3 if self._device else ended - began
        return self._seconds

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _note_gradient(self, parameter: object) -> None:
        self._laps[self._began] = self._now()

    def _now(self) -> Any:
        """Python runs ahead of a GPU, so there the device notes the time."""
        if not self._device:
            return perf_counter()
        cuda = sys.modules["torch"].cuda
        return cuda.current_stream(self._device).record_event(cuda.Event(enable_timing=True))


def _heard(run: Run) -> dict[int, _Work]:
    return {rank: _Work(*work) for rank, work in run.share(_TOPIC).items()}


def _minus(work: _Work, earlier: _Work) -> _Work:
    return _Work(*(now - then for now, then in zip(work, earlier, strict=True)))


def _slowest(window: dict[int, _Work], measure: str) -> tuple[float, int]:
    """By how many seconds one rank is behind the mean of the others, and which.

    `working` includes `waiting`, but hides it where DDP has the ranks meet before the forward pass too.
    """
    *others, (most, rank) = sorted((getattr(work, measure), rank) for rank, work in window.items())
    return most - sum(seconds for seconds, _ in others) / len(others), rank


def _tokens_in(batch: Any) -> Any:
    """Without padding, if the batch has a mask that tells it. The count stays on the mask's device."""
    shape = getattr(batch.get("input_ids"), "shape", None) if isinstance(batch, Mapping) else None
    if shape is None:
        return 0
    mask = batch.get("attention_mask")
    if getattr(mask, "shape", None) != shape:
        return math.prod(shape)
    count = mask.count_nonzero() if hasattr(mask, "count_nonzero") else (mask != 0).sum()
    return int(count) if getattr(count, "is_cpu", True) else count


def _samples_in(batch: Any, depth: int = 3) -> int:
    """The length of the first tensor or array in a batch, or 0."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    parts = (
        batch.values() if isinstance(batch, Mapping) else batch[:8] if isinstance(batch, tuple | list) else ()
    )
    return next(filter(None, (_samples_in(part, depth - 1) for part in parts)), 0) if depth else 0


def _memory() -> dict[str, float]:
    import psutil

    memory = {"memory_mb": psutil.Process().memory_info().rss / 1e6}
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        memory["cuda_allocated_mb"] = torch.cuda.memory_allocated() / 1e6
        memory["cuda_peak_mb"] = torch.cuda.max_memory_allocated() / 1e6
        memory["cuda_reserved_mb"] = torch.cuda.memory_reserved() / 1e6
    return memory
