"""Translates an Ignite or MONAI engine's events."""

from trainhooks import require_extra

require_extra("ignite", "ignite")

from ._adapter import IgniteAdapter  # noqa: E402

__all__ = ["IgniteAdapter"]
