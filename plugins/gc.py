"""Garbage collection at chosen moments, at the cost of only what training has made."""

from __future__ import annotations

import gc
import logging
import os
import sys
import time
from typing import Annotated

from trainhooks import Run, get_logger, hookimpl
from trainhooks.specs import EVENTS
from trainhooks.support import Count, Rule, checked

__all__ = ["GarbageCollector"]

log = get_logger(__name__)

_EVENTS = [name for name, event in EVENTS.items() if not event.live]
# Each trigger's events. An evaluator alone has no iterations or epochs, so the second stands in there.
_TRIGGERS = {
    "epoch": ("epoch_end", "eval_end"),
    "iteration": ("iteration_end", "batch"),
    **{event: (event,) for event in _EVENTS},
    "epoch_end": ("epoch_end", "eval_end"),
    "iteration_end": ("iteration_end", "batch"),
}
_HEARD = {event for events in _TRIGGERS.values() for event in events}
_LEVELS = {"debug": 10, "info": 20, "warning": 30, "error": 40, "critical": 50}
_SAFETY_THRESHOLD = 100_000
# Python 3.12 keeps a few hundred immortal objects frozen by itself.
_FROZEN_BY_PYTHON = 2_000

# The thresholds to go back to, while any collector has raised them.
_original_thresholds: list[tuple[int, int, int]] = []

_Trigger = Annotated[
    str, Rule(lambda name: name.lower().removeprefix("on_") in _TRIGGERS, f"one of {', '.join(_TRIGGERS)}")
]
_Level = Annotated[
    int | str,
    Rule(
        lambda level: str(level).lower() in _LEVELS or level in _LEVELS.values(),
        f"one of {', '.join(f'{name} ({number})' for name, number in _LEVELS.items())}",
    ),
]


class GarbageCollector:
    """Collects on every rank at the same moment, and logs what it did.

    Args:
        trigger: `epoch`, `iteration`, or any event's name, such as `checkpoint`.
        every: Collect on every Nth trigger.
        log_level: The level of the log line, as a name or a number.
        freeze: Set aside what is alive when training starts, so that collections need not walk it.
        sweep_every: Make every Nth collection a full one, which also frees frozen cycles.
        automatic: `False` holds back Python's own collections between triggers.
        malloc_trim: Hand freed memory back to the system, where the C library can.
        empty_cuda_cache: Hand unused CUDA memory back to the driver.
    """

    all_ranks = True

    @checked
    def __init__(
        self,
        trigger: _Trigger = "epoch",
        every: Count = 1,
        log_level: _Level = "info",
        *,
        freeze: bool = True,
        sweep_every: Count = 100,
        automatic: bool = True,
        malloc_trim: bool = False,
        empty_cuda_cache: bool = False,
    ) -> None:
        self._every = every
        self._level = _LEVELS[log_level.lower()] if isinstance(log_level, str) else log_level
        self._freeze = freeze
        self._sweep_every = sweep_every
        self._automatic = automatic
        self._malloc_trim = malloc_trim
        self._empty_cuda_cache = empty_cuda_cache
        self._frozen = False
        self._holds_thresholds = False
        self._triggers = 0
        self._since_sweep = 0
        # Hide the other triggers: merely listening for metrics would have every tensor read.
        for event in _HEARD.difference(_TRIGGERS[trigger.lower().removeprefix("on_")]):
            setattr(self, f"_at_{event}", None)

    def collect(self) -> int:
        """Collect now, and return the number of unreachable objects. Fit for use as a framework's handler."""
        self._since_sweep += 1
        return self._collect(sweep=self._frozen and self._since_sweep >= self._sweep_every)

    @hookimpl
    def on_run_start(self, run: Run) -> None:
        log.debug("gc is active")  # a first log line imports much, which must not follow a collection
        if run.kind != "fit":
            return
        self._holds_thresholds = not self._automatic and not _original_thresholds
        if self._holds_thresholds:
            _original_thresholds.append(gc.get_threshold())
            gc.set_threshold(max(_SAFETY_THRESHOLD, gc.get_threshold()[0]))
        # There is no way to thaw only our share, so a freeze made by someone else is left as it is.
        if self._freeze and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            gc.collect()
            gc.freeze()
            self._frozen = True
            self._since_sweep = 0

    @hookimpl
    def on_run_end(self) -> None:
        if self._holds_thresholds:
            self._holds_thresholds = False
            _restore_thresholds()
        if self._frozen:
            self._frozen = False
            self._collect(sweep=True)

    def _collect(self, *, sweep: bool) -> int:
        logged = logging.getLogger(__name__).isEnabledFor(self._level)
        resident = _resident_mb() if logged else 0.0
        counts = gc.get_count()
        began = time.perf_counter()
        if sweep:
            gc.unfreeze()
        unreachable = gc.collect()
        if self._frozen and sweep:
            gc.freeze()
            self._since_sweep = 0
        elif self._frozen and unreachable:
            unreachable += gc.collect()  # what the first pass's finalizers let go
        if self._malloc_trim and sys.platform == "linux":
            import ctypes

            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # only glibc has it
        cuda = {"cuda_returned_mb": _release_cuda_mb()} if self._empty_cuda_cache else {}
        pause = time.perf_counter() - began
        if logged:
            log.log(
                self._level,
                "garbage swept" if sweep else "garbage collected",
                counts_before="/".join(map(str, counts)),
                counts_after="/".join(map(str, gc.get_count())),
                unreachable=unreachable,
                pause_ms=round(pause * 1e3, 3),
                returned_mb=round(max(resident - _resident_mb(), 0.0), 1),
                **cuda,
            )
        return unreachable

    def _at(self, event: str, run: Run) -> None:
        if run.kind == "fit" and event not in _EVENTS:
            return
        self._triggers += 1
        # The run's own counters keep ranks in step, across a resume too.
        counts = {"iteration_end": run.iteration, "epoch_start": run.epoch, "epoch_end": run.epoch}
        if not counts.get(event, self._triggers) % self._every:
            self.collect()


for _event in _HEARD:
    setattr(GarbageCollector, f"_at_{_event}", EVENTS[_event].method(GarbageCollector._at, ["run"]))


def _restore_thresholds() -> None:
    if _original_thresholds:
        gc.set_threshold(*_original_thresholds.pop())


# A forked loader worker hears no triggers, so it needs Python's own collections back.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_thresholds)


def _resident_mb() -> float:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    except OSError:
        return 0.0


def _release_cuda_mb() -> float:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0.0
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    return round(float(reserved - torch.cuda.memory_reserved()) / 1e6, 1)
