"""structlog over the standard `trainhooks` logger, without configuring either globally."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from .secrets import redact

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger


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


@functools.cache
def _import_structlog() -> Any:
    import random

    # structlog imports rich if it is there, and rich draws from `random`, which would change a seeded run.
    state = random.getstate()
    import structlog

    random.setstate(state)
    return structlog


@functools.cache
def _wrap(name: str) -> BoundLogger:
    import logging

    structlog = _import_structlog()
    processors: list[Any] = [
        structlog.stdlib.filter_by_level,
        structlog.contextvars.merge_contextvars,
        structlog.processors.format_exc_info,
        _render,
    ]
    return cast("BoundLogger", structlog.stdlib.BoundLogger(logging.getLogger(name), processors, {}))


def _render(logger: object, method: str, fields: Mapping[str, Any]) -> str:
    pairs = [f"{_show(key)}={_show(value)}" for key, value in _flatten(fields)]
    line = " ".join([str(fields.get("event", "")), *pairs])
    return redact(f"{line}\n{fields['exception']}" if "exception" in fields else line)


def _flatten(fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A mapping's entries become fields, so that a metric may be named `event` or `epoch`."""
    pairs: list[tuple[str, Any]] = []
    for key, value in fields.items():
        if key not in ("event", "exception"):
            pairs += value.items() if isinstance(value, Mapping) else [(key, value)]
    return pairs


def _show(value: object) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if text and text.isprintable() and " " not in text else repr(text)
