"""Pieces in, batches out: shuffling, ranks and an exact resume for any plugin's data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainhooks import require_extra

from ._options import StreamOptions
from ._plugin import SourcePlugin

if TYPE_CHECKING:
    from ._outputs.ray_data import StreamDatasource as StreamDatasource
    from ._pieces import Piece, Source, naming_errors
    from ._stream import Stream, TorchStream, mix
    from ._tables import take_rows

# StreamDatasource is public too, but listing it would make `import *` need Ray.
__all__ = [
    "Piece",
    "Source",
    "SourcePlugin",
    "Stream",
    "StreamOptions",
    "TorchStream",
    "mix",
    "naming_errors",
    "take_rows",
]

# These load Arrow, which a job that only builds its hooks need not wait for.
_LAZY = {
    "Piece": "._pieces",
    "Source": "._pieces",
    "Stream": "._stream",
    "StreamDatasource": "._outputs.ray_data",
    "TorchStream": "._stream",
    "mix": "._stream",
    "naming_errors": "._pieces",
    "take_rows": "._tables",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "StreamDatasource":
        require_extra("ray", "ray")
    require_extra("streams", "pyarrow", "numpy", "cloudpickle")
    return getattr(import_module(_LAZY[name], __name__), name)
