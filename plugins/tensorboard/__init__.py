"""`tensorboard`: metrics, params and artifacts into TensorBoard's event files, from a helper process."""

from ._plugin import TensorBoard

__all__ = ["TensorBoard"]
