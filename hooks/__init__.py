"""Event hooks for PyTorch training: write a plugin once, run it under any framework."""

from typing import TYPE_CHECKING

from ._discovery import require_extra
from ._dispatch import PluginStats
from ._errors import ConfigError, JournalError, OtherRankError, StateError
from ._logging import get_logger
from ._loop import Loop
from ._manager import Hooks
from ._run import Run
from ._secrets import redact
from .specs import hookimpl

if TYPE_CHECKING:
    from ._journal_writer import JournalWriter
    from ._relay import Relay
    from ._replay import replay
else:
    # These need json, subprocess and more, which would double the time that `import trainhooks` takes.
    _LAZY = {"JournalWriter": "._journal_writer", "Relay": "._relay", "replay": "._replay"}

    def __getattr__(name):
        from importlib import import_module

        if name not in _LAZY:
            raise AttributeError(f"module 'trainhooks' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name], __name__), name)


__all__ = [
    "ConfigError",
    "Hooks",
    "JournalError",
    "JournalWriter",
    "Loop",
    "OtherRankError",
    "PluginStats",
    "Relay",
    "Run",
    "StateError",
    "get_logger",
    "hookimpl",
    "redact",
    "replay",
    "require_extra",
]
