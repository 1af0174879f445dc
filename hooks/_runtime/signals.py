"""Lets several plugins hear one signal, and puts the earlier handler back when the last has left."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Collection
from typing import Any

from .._values.errors import ConfigError
from .._values.logging import get_logger

log = get_logger("trainhooks")

# For each signal that is being heard: the handler from before, and the listeners' callbacks.
_heard: dict[int, tuple[Any, dict[Signals, Callable[[str], None]]]] = {}


class Signals:
    """The signals that a plugin's option names, such as `["SIGTERM"]`. `plugin` is its name, for messages."""

    def __init__(self, names: Collection[str] | str, *, plugin: str) -> None:
        self._plugin = plugin
        self._numbers = {self._named(name) for name in ([names] if isinstance(names, str) else names)}

    def listen(self, callback: Callable[[str], None]) -> None:
        """Until `close`, call `callback` with the name of each signal that arrives."""
        if threading.current_thread() is threading.main_thread():
            for number in self._numbers:
                _heard.setdefault(number, (signal.signal(number, _handle), {}))[1][self] = callback
        elif self._numbers:
            log.warning(f"{self._plugin} cannot hear signals: training is not on the main thread")

    def close(self) -> None:
        """Stop listening."""
        for number, (_, callbacks) in list(_heard.items()):
            if callbacks.pop(self, None) and not callbacks:
                _restore(number)

    def _named(self, name: str | int) -> signal.Signals:
        choices = {found.name: found for found in signal.Signals if found.name not in ("SIGKILL", "SIGSTOP")}
        text = name.name if isinstance(name, signal.Signals) else str(name).upper()
        if (number := choices.get(f"SIG{text.removeprefix('SIG')}")) is None:
            raise ConfigError(
                f"{self._plugin} cannot catch a signal named {name!r}. Use one like SIGTERM or SIGUSR1."
            )
        return number


def _handle(number: int, frame: object) -> None:
    for callback in list(_heard[number][1].values()) if number in _heard else ():
        callback(signal.Signals(number).name)


def _restore(number: int) -> None:
    earlier, _ = _heard.pop(number)
    if signal.getsignal(number) is _handle:  # a framework may have put its own back already
        signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def _restore_all() -> None:
    for number in list(_heard):
        _restore(number)


# A forked loader worker has no run, and must die of SIGTERM as usual.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_all)
