"""`replay`: feeds a journal to plugins."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._loading.selection import activate
from .._runtime.dispatch import PluginStats
from .._values.logging import get_logger
from .playback import Playback
from .reader import JournalReader

log = get_logger("trainhooks")


def replay(path: str | os.PathLike[str], plugins: Iterable[object]) -> dict[str, PluginStats]:
    """Deliver a journal's events to `plugins` (instances and names), and return their calls and failures.

    Errors are contained as in a live run. A journal without an end replays as `interrupted`. At a
    damaged line the plugins hear that same end, and `JournalError` is raised.
    """
    return feed(activate(plugins, {}, environment=False), JournalReader(path))


def feed(
    plugins: Mapping[str, object],
    reader: JournalReader,
    advance: Callable[[int], None] = lambda offset: None,
    identity: Mapping[str, Any] = {},
) -> dict[str, PluginStats]:
    """`replay`, for active plugins. `advance` is told now and then how many bytes have been read.

    `identity` replaces fields of the journal's first line.
    """
    with reader:
        record = reader.read()
        if record is None:
            log.warning("nothing to replay: the journal holds no whole event", path=reader.path)
            return dict.fromkeys(plugins, PluginStats())
        playback = Playback({**record, **identity}, plugins)
        try:
            playback.start()
            for record in reader:
                playback.play(record)
                if not reader.line % 1024:
                    advance(reader.offset)
            advance(reader.offset)
        finally:
            stats = playback.end(record)
    return stats
