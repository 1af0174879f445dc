"""Small helpers for plugins and adapters. The built-in ones use the same."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Literal

from ._values.errors import StateError, describe, suggest
from ._values.gradients import RecentValues, gradient_norms
from ._values.logging import WarnOnce, keeping_random
from ._values.options import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Rule,
    Text,
    Whole,
    check_options,
    checked,
)
from ._values.secrets import is_secret_name

__all__ = [
    "Count",
    "Fraction",
    "NonNegative",
    "Positive",
    "RecentValues",
    "Rule",
    "Text",
    "WarnOnce",
    "Whole",
    "check_options",
    "checked",
    "describe",
    "direction_of",
    "duration",
    "gradient_norms",
    "is_secret_name",
    "keeping_random",
    "replacing",
    "suggest",
    "version_of",
]

_LOWER_IS_BETTER = {
    *("loss", "error", "err", "perplexity", "ppl", "mse", "mae", "rmse", "nll", "wer", "cer", "fid"),
}
_HIGHER_IS_BETTER = {
    *("acc", "accuracy", "auc", "auroc", "precision", "recall", "dice", "iou", "miou", "map", "bleu"),
    *("f1", "r2", "psnr", "ssim", "rouge", "reward"),
}


def direction_of(metric: str) -> Literal["min", "max"] | None:
    """Which extreme of a metric is the good one, if its name tells: `val_loss` is "min", `meanDice` "max"."""
    words = set(re.split(r"[^a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", metric).lower()))
    words |= {word.rstrip("0123456789") for word in words}
    if words & _LOWER_IS_BETTER:
        return "min"
    return "max" if words & _HIGHER_IS_BETTER else None


def duration(seconds: float) -> str:
    """A length of time as people read it, such as `1:02:03`."""
    from datetime import timedelta

    return str(timedelta(seconds=round(min(seconds, 1e12))))


def version_of(state: object, newest: int, owner: str) -> int:
    """The `version` of a saved state. Raises a `StateError` unless it is from 1 to `newest`."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if type(version) is not int or not 1 <= version <= newest:
        raise StateError(
            f"the saved state of {owner} has format version {version!r}, and this trainhooks reads up to "
            f"version {newest}: upgrade trainhooks, or check that the state is not damaged"
        )
    return version


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Gives a path to write to, which then takes the place of `path`: whole, or not at all."""
    folder, name = os.path.split(path)
    draft = os.path.join(folder, f".{os.urandom(4).hex()}.{name[-100:]}.part")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
