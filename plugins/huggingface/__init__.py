"""Streams Hugging Face datasets and data files into Arrow, PyTorch and Ray Data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._plugin import HuggingFace

if TYPE_CHECKING:
    from ._ray import HuggingFaceDatasource as HuggingFaceDatasource
    from ._stream import Stream, TorchStream

# HuggingFaceDatasource is public too, but listing it would make `import *` need Ray.
__all__ = ["HuggingFace", "Stream", "TorchStream"]

_LAZY = {"HuggingFaceDatasource": "._ray", "Stream": "._stream", "TorchStream": "._stream"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "HuggingFaceDatasource":
        from trainhooks import require_extra

        require_extra("ray", "ray", "datasets")
    return getattr(import_module(_LAZY[name], __name__), name)
