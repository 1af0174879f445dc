"""Tells what kind of source `read_dataset` was given, without opening it."""

import glob
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import fsspec

from trainhooks.streams import Source

from .._io.names import TABLE_FORMATS, format_of
from .._options import Options
from .paths import open_paths

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def opener_for(source: object, options: Mapping[str, Any]) -> Callable[[Options], Source] | None:
    """What opens this source, or None if it is for another plugin."""
    # Nobody holds a dataset object without having imported the library.
    datasets = sys.modules.get("datasets")
    if datasets is not None and isinstance(
        source,
        datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict | datasets.IterableDatasetDict,
    ):
        from .._datasets.objects import open_object

        return partial(open_object, source)
    if (
        isinstance(source, str)
        and _HUB_ID.fullmatch(source)
        and not (os.path.exists(source) or format_of(source) in TABLE_FORMATS)
    ):
        from .hub import open_hub

        return partial(open_hub, source)
    listed: Any = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(one, str | os.PathLike) for one in listed):
        return None
    locations = [os.fsdecode(one) for one in listed]
    if all(_may_hold_data(location, options.get("format")) for location in locations):
        return partial(open_paths, locations)
    return None


def _may_hold_data(location: str, chosen_format: object) -> bool:
    if "://" in location:
        return re.split("::|://", location)[0] in fsspec.available_protocols()
    # Most .bin and .npy files hold something other than tokens.
    is_named = format_of(location) not in (None, "tokens")
    if chosen_format or is_named or glob.has_magic(location) or os.path.isdir(location):
        return True
    return os.sep in location and not os.path.exists(location)  # to be reported as missing
