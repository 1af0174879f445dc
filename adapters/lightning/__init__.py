"""Translates a Lightning trainer's events, for `lightning.pytorch` and `pytorch_lightning` alike."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._adapter import LightningAdapter

if TYPE_CHECKING:
    from ._logger import HooksCallback, HooksLogger

__all__ = ["HooksCallback", "HooksLogger", "LightningAdapter"]


def __getattr__(name: str) -> Any:
    """These two derive from Lightning's classes, so asking for them imports it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("._logger", __name__), name)
