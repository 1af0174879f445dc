"""Event hooks for PyTorch training: write a plugin once, run it under any framework."""

from typing import TYPE_CHECKING

from ._loading.discovery import require_extra
from ._runtime.dispatch import PluginStats
from ._runtime.evaluation import Evaluation
from ._runtime.hooks import Hooks
from ._runtime.loop import Loop
from ._runtime.ranks import Place, find_place
from ._runtime.reading import Reading
from ._runtime.run import Run
from ._runtime.signals import Signals, heard_signals
from ._values.errors import ConfigError, JournalError, OtherRankError, StateError
from ._values.gradients import gradient_norm
from ._values.logging import get_logger
from ._values.secrets import redact
from .specs import hookimpl

if TYPE_CHECKING:
    from ._journal.history import History, read_history
    from ._journal.replay import replay
    from ._journal.writer import JournalWriter
    from ._relay.charts import Charts
    from ._relay.relay import Relay
    from ._relay.tracker import Sender, Tracker
else:
    # These need json, subprocess and more, which would double the time that `import trainhooks` takes.
    _LAZY = {
        "History": "._journal.history",
        "read_history": "._journal.history",
        "Charts": "._relay.charts",
        "JournalWriter": "._journal.writer",
        "Relay": "._relay.relay",
        "Sender": "._relay.tracker",
        "Tracker": "._relay.tracker",
        "replay": "._journal.replay",
    }

    def __getattr__(name):
        from importlib import import_module

        if name not in _LAZY:
            raise AttributeError(f"module 'trainhooks' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name], __name__), name)


__all__ = [
    "Charts",
    "ConfigError",
    "Evaluation",
    "History",
    "Hooks",
    "JournalError",
    "JournalWriter",
    "Loop",
    "OtherRankError",
    "Place",
    "PluginStats",
    "Reading",
    "Relay",
    "Run",
    "Sender",
    "Signals",
    "StateError",
    "Tracker",
    "find_place",
    "get_logger",
    "gradient_norm",
    "heard_signals",
    "hookimpl",
    "read_history",
    "redact",
    "replay",
    "require_extra",
]
