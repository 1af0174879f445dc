"""Users' images as PNG files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

MAX_PIXELS = 100_000_000
_CHANNELS = (1, 3, 4)


def write_image(image: Any, path: Path) -> None:
    if hasattr(image, "savefig"):
        image.savefig(path, format="png")
        return
    from PIL import Image

    if not isinstance(image, Image.Image):
        image = Image.fromarray(_as_bytes(_as_rows(image)))
    elif image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        image = Image.fromarray(_as_bytes(image)) if image.mode in ("I", "F") else image.convert("RGB")
    image.save(path, "PNG", compress_level=1)  # the training thread waits for this


def _as_rows(image: Any) -> Any:
    """An array of height x width, or height x width x channels."""
    import numpy as np

    if not hasattr(image, "shape"):
        raise TypeError(
            f"an image is a tensor, an array, a PIL image, a matplotlib figure or a path, "
            f"not {type(image).__name__}"
        )
    shape, is_tensor = tuple(image.shape), hasattr(image, "detach")
    if not 0 < np.prod(shape) <= 4 * MAX_PIXELS:
        raise ValueError(f"an image of shape {shape} is empty, or over the limit of {MAX_PIXELS:,} pixels")
    if is_tensor:
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image  # NumPy has no bfloat16
    array = np.asarray(image)
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    # Where both would fit, torch puts the channels first and NumPy last.
    if array.ndim == 3 and len(array) in _CHANNELS and (is_tensor or array.shape[2] not in _CHANNELS):
        array = array.transpose(1, 2, 0)
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise ValueError(
            f"an image has the shape HxW, CxHxW or HxWxC with 1, 3 or 4 channels, not {shape}: "
            f"log the images of a batch one by one"
        )
    return array[:, :, 0] if array.shape[2:] == (1,) else array


def _as_bytes(pixels: Any) -> Any:
    """Floats from 0 to 1 and whole numbers from 0 to 255 keep their brightness. Others are stretched."""
    import numpy as np

    array = np.asarray(pixels)
    if array.dtype == np.uint8:
        return array
    low, high = 0.0, 255.0 if np.issubdtype(array.dtype, np.integer) else 1.0
    array = array.astype(np.float64)
    finite = array[np.isfinite(array)]
    if finite.size and not low <= finite.min() <= finite.max() <= high:
        low, high = finite.min(), finite.max()
    return (np.nan_to_num((array - low) / (high - low or 1)).clip(0, 1) * 255).round().astype(np.uint8)
