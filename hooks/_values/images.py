"""Users' images as PNG files. Imported only when one is logged."""

from __future__ import annotations

import colorsys
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

MAX_PIXELS = 100_000_000
_CHANNELS = (1, 3, 4)
_GAP = 2  # pixels between the images of a batch
_GREY = 128
_MOST_CLASSES = 40  # an image with higher numbers can be seen as it is
_UNLABELLED = (255, -1, -100)


def write_image(image: Any, path: Path) -> None:
    if hasattr(image, "savefig"):
        _check_pixels(math.prod(image.figure.bbox.size))
        image.savefig(path, format="png")
        return
    if isinstance(image, Image.Image) and image.mode in ("LA", "P", "I;16"):  # an array would lose these
        _check_pixels(math.prod(image.size))
    else:
        batch = _as_batch(image)
        _check_pixels(math.prod(batch.shape[:3]))
        is_mask = batch.shape[3] == 1 and _holds_classes(batch)
        image = Image.fromarray(_as_grid(_in_colours(batch[..., 0]) if is_mask else _as_bytes(batch)))
    image.save(path, "PNG", compress_level=1)  # the training thread waits for this


def _check_pixels(count: float) -> None:
    if not 0 < count <= MAX_PIXELS:
        raise ValueError(f"this image or batch is empty, or over the limit of {MAX_PIXELS:,} pixels")


def _as_batch(image: Any) -> Any:
    """An array of images x height x width x channels."""
    if isinstance(image, list | tuple):
        batches = list(map(_as_batch, image))
        _check_pixels(sum(math.prod(batch.shape[:3]) for batch in batches))
        if len({batch.shape[1:] for batch in batches}) > 1:
            raise ValueError("the images of a batch must have one shape: log others one by one")
        return np.concatenate(batches)
    if isinstance(image, Image.Image):
        _check_pixels(math.prod(image.size))
        image = np.asarray(image if image.mode in ("1", "L", "I", "F", "RGBA") else image.convert("RGB"))
    if not hasattr(image, "shape"):
        raise TypeError(
            f"an image is a tensor, an array, a PIL image, a matplotlib figure or a path, "
            f"not {type(image).__name__}"
        )
    _check_pixels(math.prod(image.shape) / max(_CHANNELS))  # before it is copied from its device
    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image  # NumPy has no bfloat16
    array = np.asarray(image)
    if array.ndim in (3, 4):
        is_last = array.shape[-1] in _CHANNELS
        # Three masks are no colour image.
        are_masks = array.ndim == 3 and array.dtype != np.uint8 and not is_last and _holds_classes(array)
        # Where both would fit, torch puts the channels first and NumPy last.
        if array.shape[-3] in _CHANNELS and (is_tensor or not is_last) and not are_masks:
            return np.moveaxis(array.reshape(-1, *array.shape[-3:]), 1, -1)
        if is_last:
            return array.reshape(-1, *array.shape[-3:])
    if array.ndim not in (2, 3):
        raise ValueError(
            f"an image has the shape HxW, CxHxW or HxWxC with 1, 3 or 4 channels, and a batch has one more "
            f"dimension in front, not {array.shape}: choose the channels or slices to show"
        )
    return array.reshape(-1, *array.shape[-2:], 1)


def _holds_classes(array: Any) -> bool:
    if array.dtype.kind not in "iub":
        return False
    classes = array[~np.isin(array, _UNLABELLED)]
    return bool(classes.any() and 0 <= classes.min() <= classes.max() < _MOST_CLASSES)


def _in_colours(masks: Any) -> Any:
    """A class has the same colour in every image: 0 is black, 1 is white, and the others' hues lie apart."""
    if masks.dtype == bool:
        return _as_bytes(masks[..., None])
    hues = (colorsys.hsv_to_rgb(0.382 * number % 1, 0.9, 1) for number in range(_MOST_CLASSES - 2))
    colours = _as_bytes(np.array([(0, 0, 0), (1, 1, 1), *hues, (0.5, 0.5, 0.5)]))
    return colours[np.where(np.isin(masks, _UNLABELLED), _MOST_CLASSES, masks)]


def _as_bytes(array: Any) -> Any:
    """Floats from 0 to 1 and whole numbers from 0 to 255 keep their brightness. Others are stretched."""
    if array.dtype == np.uint8:
        return array
    low = 0.0
    high = 255.0 if array.dtype.kind in "iu" else 1.0
    array = array.astype(np.promote_types(array.dtype, np.float32))
    finite = array[np.isfinite(array)]
    if finite.size and not low <= finite.min() <= finite.max() <= high:
        low = finite.min()
        high = finite.max()
    return (np.nan_to_num((array - low) / (high - low or 1)).clip(0, 1) * 255).round().astype(np.uint8)


def _as_grid(batch: Any) -> Any:
    """One image, about square, with the batch's images in rows."""
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    padded = np.pad(batch, ((0, rows * columns - count), (0, _GAP), (0, _GAP), (0, 0)), constant_values=_GREY)
    grid = padded.reshape(rows, columns, height + _GAP, width + _GAP, channels).swapaxes(1, 2)
    grid = grid.reshape(rows * (height + _GAP), -1, channels)[:-_GAP, :-_GAP]
    return grid[..., 0] if channels == 1 else grid
