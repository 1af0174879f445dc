"""Tools for testing plugins and adapters. None of them needs torch or a test runner."""

from ._adapter_check import Job, check_adapter
from ._plugin_check import check_plugin
from ._recorder import Event, Recorder

__all__ = ["Event", "Job", "Recorder", "check_adapter", "check_plugin"]
