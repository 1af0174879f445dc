"""Streams Hugging Face datasets and data files into Arrow, PyTorch and Ray Data."""

from typing import TYPE_CHECKING, Any

from trainhooks import require_extra

from ._plugin import HuggingFace

if TYPE_CHECKING:
    from ._ray import HuggingFaceDatasource as HuggingFaceDatasource

# HuggingFaceDatasource is public too, but listing it would make `import *` need Ray.
__all__ = ["HuggingFace"]


def __getattr__(name: str) -> Any:
    if name != "HuggingFaceDatasource":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra("ray", "ray", "datasets")
    from ._ray import HuggingFaceDatasource

    return HuggingFaceDatasource
