"""Translates a Lightning trainer's events, for `lightning.pytorch` and `pytorch_lightning` alike."""

from ._adapter import LightningAdapter

__all__ = ["LightningAdapter"]
