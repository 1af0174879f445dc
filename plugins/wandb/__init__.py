"""`wandb`: params, metrics and artifacts into a Weights & Biases run, from a helper process."""

from ._plugin import WandB

__all__ = ["WandB"]
