"""Which of a folder's files are its data."""

import mimetypes
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from trainhooks import ConfigError, get_logger

from .._io.files import File
from .._io.names import TABLE_FORMATS, format_of, splits_named
from .._options import Options, choose_split
from .splits import own_name, splits_by_card, splits_by_name

log = get_logger(__name__)

_NOT_DATA = ("dataset_info.json", "dataset_infos.json")


def visible(found: Mapping[str, File]) -> dict[str, File]:
    """In sorted order."""
    return {path: found[path] for path in sorted(found) if not _is_hidden(f"/{path}", found[path].format)}


def _is_hidden(path: str, kind: str | None) -> bool:
    # Spark starts the names of its own files with an underscore, but so do cameras.
    return "/." in path or ("/__" in path.rpartition("/")[0] if kind == "imagefolder" else "/_" in path)


def data_in_folder(found: Mapping[str, File], folder: str, options: Options) -> list[File]:
    """Of the `visible` files."""
    counts = Counter(file.format for path, file in found.items() if not path.endswith(_NOT_DATA))
    # Notes and logos lie beside all kinds of data, so among the other formats the commonest wins.
    commonest = max(("imagefolder", "webdataset", "text"), key=counts.__getitem__)
    kinds = {options.format} if options.format else counts.keys() & TABLE_FORMATS or {commonest}
    paths = [path for path, file in found.items() if file.format in kinds and not path.endswith(_NOT_DATA)]
    if options.format and not paths:
        paths = [path for path in found if not path.endswith("/")]
    if not paths:
        raise FileNotFoundError(
            f"{folder} holds no Parquet, Arrow, JSON, CSV, TSV, text, tar or image file. For token ids or "
            "other names pass format=; for audio pass what datasets.load_dataset gives."
        )
    if any("=" in path and re.search(r"[^/=]+=[^/]*/", path) for path in paths):
        log.warning("values in folder names such as key=value are not read as columns", folder=folder)

    images = "imagefolder" in kinds
    splits = splits_by_card(found.get("README.md"), paths, folder, options.config)
    if not splits:
        splits = splits_by_name(paths, images=images)
        if images and options.split and not splits:
            _refuse_doubtful_split(paths, folder)
        if not splits or (options.split is None and len(splits) == 1):
            splits = {"train": paths}
    split = choose_split(splits, own_name(options.split, splits), folder)
    elsewhere = {path for name in splits.keys() - {split} for path in splits[name]}
    shared = elsewhere.intersection(splits[split])
    if shared:
        log.warning("a file of this split belongs to another too", split=split, file=min(shared))
    left_out = list(filter(_may_hold_images, set(found).difference(*splits.values())))
    if left_out and (images or len(left_out) > len(paths)):
        log.warning("images are left out", folder=folder, count=len(left_out), first=min(left_out))
    return [found[path] for path in sorted(splits[split])]


def _refuse_doubtful_split(paths: Sequence[str], folder: str) -> None:
    """All images make the split `train`, unless some names hint that they should not."""
    for path in paths:
        parent, _, name = path.rpartition("/")
        if splits_named(parent) or splits_named(name) - {"train"}:
            raise ConfigError(
                f"In {folder}, {path} may belong to a split, or only be named like one. Leave split= out to "
                "read all images, or name those of the split by their own folder or a glob."
            )


def _may_hold_images(path: str) -> bool:
    return format_of(path) in ("imagefolder", "zip") or "image/" in str(mimetypes.guess_type(path))
