"""Streams Hugging Face datasets and data files into Arrow, PyTorch and Ray Data."""

from typing import TYPE_CHECKING, Any

from trainhooks import require_extra, streams

from ._plugin import HuggingFace

if TYPE_CHECKING:
    from trainhooks.streams import Stream, TorchStream

    from ._ray import HuggingFaceDatasource as HuggingFaceDatasource

# HuggingFaceDatasource is public too, but listing it would make `import *` need Ray.
__all__ = ["HuggingFace", "Stream", "TorchStream"]


def __getattr__(name: str) -> Any:
    if name in ("Stream", "TorchStream"):
        return getattr(streams, name)
    if name != "HuggingFaceDatasource":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("ray", "ray", "datasets")
    from ._ray import HuggingFaceDatasource

    return HuggingFaceDatasource
