"""`comet`: params and metrics to Comet, online or into offline archives, from a helper process."""

from ._plugin import Comet

__all__ = ["Comet"]
