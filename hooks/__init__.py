"""Event hooks for PyTorch training: write a plugin once, run it under any framework."""

from ._discovery import require_extra
from ._dispatch import PluginStats
from ._errors import ConfigError, PluginError, StateError
from ._logging import get_logger
from ._loop import Loop
from ._manager import Hooks
from ._run import Run
from ._secrets import redact
from .specs import hookimpl

__all__ = [
    "ConfigError",
    "Hooks",
    "Loop",
    "PluginError",
    "PluginStats",
    "Run",
    "StateError",
    "get_logger",
    "hookimpl",
    "redact",
    "require_extra",
]
