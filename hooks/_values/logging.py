"""structlog over the standard `trainhooks` logger, without configuring either globally."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from .secrets import redact

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger

_MOST_WARNINGS = 100


def get_logger(name: str) -> BoundLogger:
    """A structlog logger below the `trainhooks` logger: `event key=value` lines, with secrets masked."""
    if name.partition(".")[0] != "trainhooks":
        name = f"trainhooks.{name}"
    return cast("BoundLogger", _LazyLogger(name))


class _LazyLogger:
    """structlog takes several times as long to import as the whole core, so it waits for a first line."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return getattr(_wrap(self._name), method)


class WarnOnce:
    """Call it as you would `log.warning`. It says each message, with its fields, only once."""

    def __init__(self, log: BoundLogger) -> None:
        self._log = log
        self._said: set[str] = set()

    def __call__(self, message: str, **fields: object) -> None:
        line = f"{message}{fields}"
        if line not in self._said and len(self._said) < _MOST_WARNINGS:
            self._said.add(line)
            self._log.warning(message, **fields)


@contextlib.contextmanager
def keeping_random() -> Iterator[None]:
    """Puts Python's `random` back afterwards, so that a library's draws do not change a seeded run."""
    import random

    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@functools.cache
def _wrap(name: str) -> BoundLogger:
    import logging

    with keeping_random():  # structlog imports rich if it is there, and rich draws from it
        import structlog

    processors: list[Any] = [
        structlog.stdlib.filter_by_level,
        structlog.contextvars.merge_contextvars,
        structlog.processors.format_exc_info,
        _render,
    ]
    return structlog.stdlib.BoundLogger(logging.getLogger(name), processors, {})


def _render(logger: object, method: str, fields: Mapping[str, Any]) -> str:
    # A mapping's entries become fields, so that a metric may be named `event` or `epoch`.
    pairs = [
        f"{_show(name)}={_show(item)}"
        for key, value in fields.items()
        if key not in ("event", "exception")
        for name, item in (value.items() if isinstance(value, Mapping) else [(key, value)])
    ]
    line = " ".join([str(fields.get("event", "")), *pairs])
    return redact(f"{line}\n{fields['exception']}" if "exception" in fields else line)


def _show(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if text and text.isprintable() and " " not in text else repr(text)
