"""Lets several plugins hear one signal, and makes a signal to stop hold for the whole process."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from .._values.errors import ConfigError
from .._values.logging import get_logger

log = get_logger("trainhooks")


@dataclasses.dataclass
class _Process:
    earlier_handlers: dict[int, Any] = dataclasses.field(default_factory=dict)
    listeners: dict[Signals, Callable[[str], None]] = dataclasses.field(default_factory=dict)
    named: weakref.WeakSet[Signals] = dataclasses.field(default_factory=weakref.WeakSet)
    is_handling: bool = False
    is_run_ending: bool = False
    stopped_job: tuple[str, str] | None = None  # its id, and the reason


_process = _Process()


class Signals:
    """The signals that a plugin's option names, such as `["SIGTERM"]`. `plugin` is its name, for messages.

    If the callback calls `run.stop`, later runs in this process do not train until that job is resumed.
    """

    def __init__(self, names: Collection[str] | str, *, plugin: str) -> None:
        self._plugin = plugin
        self._numbers = {self._named(name) for name in ([names] if isinstance(names, str) else names)}
        _process.named.add(self)

    def listen(self, callback: Callable[[str], None]) -> None:
        """Until `close`, call `callback` with the name of each signal that arrives."""
        if threading.current_thread() is threading.main_thread():
            _process.listeners[self] = callback
            _take_over(self._numbers)
        elif self._numbers:
            log.warning(f"{self._plugin} cannot hear signals: training is not on the main thread")

    def close(self) -> None:
        """Stop listening."""
        if _process.listeners.pop(self, None) and not _process.is_run_ending:
            _give_back()

    def _named(self, name: str | int) -> signal.Signals:
        choices = {found.name: found for found in signal.Signals if found.name not in ("SIGKILL", "SIGSTOP")}
        text = name.name if isinstance(name, signal.Signals) else str(name).upper()
        number = choices.get(f"SIG{text.removeprefix('SIG')}")
        if number is None:
            raise ConfigError(
                f"{self._plugin} cannot catch a signal named {name!r}. Use one like SIGTERM or SIGUSR1."
            )
        return number


def heard_signals() -> set[signal.Signals]:
    """The signals that this process's plugins name. They are meant for training, and not for its helpers."""
    return {number for one in [*_process.named, *_process.listeners] for number in one._numbers}


def hold_if_signalled(job_id: str, reason: str) -> bool:
    """Whether the stop that is being asked for comes from a signal."""
    if _process.is_handling:
        _process.stopped_job = _process.stopped_job or (job_id, reason)
    return _process.is_handling


def held_stop(resumed_job: str | None) -> str | None:
    """The reason why no run may train, unless this one resumes the job that the signal stopped."""
    if _process.stopped_job and _process.stopped_job[0] == resumed_job:
        _process.stopped_job = None
    return _process.stopped_job and _process.stopped_job[1]


@contextlib.contextmanager
def kept_until_the_end() -> Iterator[None]:
    """A second signal must not kill a run while its last plugins close."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _take_over(list(_process.earlier_handlers))  # a framework's teardown may have put its own back
    _process.is_run_ending = True
    try:
        yield
    finally:
        _process.is_run_ending = False
        _give_back()


def _take_over(numbers: Collection[int]) -> None:
    for number in numbers:
        if signal.getsignal(number) is not _handle:
            _process.earlier_handlers[number] = signal.signal(number, _handle)


def _give_back() -> None:
    still_heard = {number for listener in _process.listeners for number in listener._numbers}
    for number in _process.earlier_handlers.keys() - still_heard:
        earlier = _process.earlier_handlers.pop(number)
        if signal.getsignal(number) is _handle:
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def _handle(number: int, frame: object) -> None:
    _process.is_handling = True
    try:
        for listener, callback in list(_process.listeners.items()):
            if number in listener._numbers:
                callback(signal.Signals(number).name)
    finally:
        _process.is_handling = False


def _leave_to_the_parent() -> None:
    """A forked child has no run. If it is a loader's worker, it must outlive a signal to the whole job."""
    numbers = list(_process.earlier_handlers)
    _process.listeners.clear()
    _give_back()
    # Private to torch. A worker calls it first, and nothing else does.
    torch_signals: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    if numbers and torch_signals and hasattr(signal, "sigwaitinfo"):
        set_handlers = torch_signals._set_worker_signal_handlers

        def set_up_worker() -> None:
            set_handlers()
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            threading.Thread(target=_obey_only_the_parent, args=(numbers,), daemon=True).start()

        torch_signals._set_worker_signal_handlers = set_up_worker


def _obey_only_the_parent(numbers: list[int]) -> None:
    while (
        arrived := signal.sigwaitinfo(numbers)
    ).si_signo != signal.SIGTERM or arrived.si_pid != os.getppid():
        pass
    os._exit(0)  # as torch's own handler does


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_the_parent)
