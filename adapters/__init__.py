"""One package per framework, each translating its events into a `trainhooks.Loop`, and what they build on."""

from ._adapter import Adapter, Link
from ._patches import Patches
from ._reporter import Reporter

__all__ = ["Adapter", "Link", "Patches", "Reporter"]
