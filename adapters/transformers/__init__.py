"""Translates the events of the Hugging Face Trainer."""

from trainhooks import require_extra

require_extra("transformers", "transformers", "accelerate", "torch")

from ._adapter import TransformersAdapter  # noqa: E402

__all__ = ["TransformersAdapter"]
