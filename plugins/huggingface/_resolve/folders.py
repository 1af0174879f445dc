"""Which of a folder's files are its data, and which make a split, by the conventions of the Hub."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import yaml
from datasets.data_files import SPLIT_KEYWORDS, sanitize_patterns
from datasets.utils.metadata import MetadataConfigs
from fsspec.utils import glob_translate
from huggingface_hub import DatasetCard

from trainhooks import ConfigError, get_logger

from .._datasets.internals import split_patterns
from .._formats.names import TABLE_FORMATS, format_of
from .._io.files import File
from .._options import Options, choose_split

log = get_logger(__name__)

Splits = dict[str, list[str]]

_NOT_DATA = ("dataset_info.json", "dataset_infos.json")


def visible(paths: Iterable[str]) -> list[str]:
    return sorted(path for path in paths if not re.search(r"(^|/)[._]", path))


def data_in_folder(found: Mapping[str, File], folder: str, options: Options) -> list[str]:
    paths = _of_one_kind(visible(found), options.format)
    if not paths:
        raise FileNotFoundError(
            f"{folder} holds no Parquet, Arrow, JSON, CSV, TSV, text, tar or image file. For other names "
            "pass format=; for audio pass what datasets.load_dataset gives."
        )
    if any(re.search(r"[^/=]+=[^/]*/", path) for path in paths):
        log.warning("values in folder names such as key=value are not read as columns", folder=folder)
    splits = _splits_by_card(found.get("README.md"), paths, folder, options.config)
    if not splits:
        splits = _splits_by_name(paths)
        if options.split is None and len(splits) == 1:
            return paths
    split = choose_split(splits, _called(options.split, splits, paths), folder)
    others = {path for name in splits.keys() - {split} for path in splits[name]}
    if shared := others.intersection(splits[split]):
        log.warning("a file of this split belongs to another too", split=split, file=min(shared))
    return sorted(splits[split])


def _of_one_kind(paths: list[str], chosen: str | None) -> list[str]:
    formats = {path: kind for path in paths if (kind := format_of(path)) and not path.endswith(_NOT_DATA)}
    if chosen:
        return [path for path in formats if formats[path] == chosen] or paths
    counts = Counter(formats.values())
    # Notes and logos lie beside all kinds of data, so among the other formats the commonest wins.
    kinds = counts.keys() & TABLE_FORMATS or {
        max(("imagefolder", "webdataset", "text"), key=counts.__getitem__)
    }
    return [path for path in formats if formats[path] in kinds]


def _matching(globs: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """The paths whose name, or which themselves, match."""
    pattern = re.compile("|".join(map(glob_translate, globs)))
    return [path for path, name in names.items() if pattern.match(name) or pattern.match(path)]


def _splits_by_name(paths: Sequence[str], *, sharded: bool = True) -> Splits:
    """The library stops at the first convention that fits a file. Here the next one gets the other files."""
    # It would also miss Train.csv and split=train, and so read them together with the test files.
    left = {path: re.sub(r"[^a-z0-9/.-]", "_", path.lower()) for path in paths}
    splits: Splits = {}

    def matching(glob: str) -> list[str]:
        return _matching([glob], left) if sharded or "-of-" not in glob else []

    while left:
        try:
            patterns = split_patterns(matching)
        except ValueError:  # data/my-set-00000-of-00001 names no split
            sharded = False
            continue
        found = {split: _matching(globs, left) for split, globs in patterns.items()}
        if not any(found.values()) or (splits and patterns == {"train": ["**"]}):
            break
        for split, files in found.items():
            splits.setdefault(split, []).extend(files)
            for path in files:
                left.pop(path, None)
    return splits


def _called(split: str | None, splits: Splits, paths: Sequence[str]) -> str | None:
    """The folder's own name for a split: `val` finds `validation`, and `train` a lone `train_sft`."""
    usual = next((str(name) for name, words in SPLIT_KEYWORDS.items() if split in words), None)
    if split in splits or usual is None:
        return split
    if usual in splits:
        return usual
    meant = sorted(_splits_by_name(paths, sharded=False).get(usual, ()))
    return next((name for name in splits if sorted(splits[name]) == meant), split)


def _splits_by_card(card: File | None, paths: Sequence[str], folder: str, config: str | None) -> Splits:
    """Empty without `configs` in a card. A partial download has only the splits whose files are there."""
    try:
        text = card.fetch(0, card.size).decode("utf-8-sig", "replace") if card and card.size else ""
        declared = "configs:" in text and DatasetCard(text).data
        configs = MetadataConfigs.from_dataset_card_data(declared) if declared else MetadataConfigs()
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the configs in README.md of {folder}: {error}") from error
    present: dict[str, Splits] = {}
    for name, told in configs.items():
        base = posixpath.normpath(told.get("data_dir") or ".") + "/"
        below = {path.removeprefix(base): path for path in paths if base == "./" or path.startswith(base)}
        if told.get("data_files") is None:
            splits = _splits_by_name(list(below))
        else:
            splits = {
                split: _matching(list(map(posixpath.normpath, globs)), {one: one for one in below})
                for split, globs in sanitize_patterns(told["data_files"]).items()
            }
        if splits := {split: [below[one] for one in files] for split, files in splits.items() if files}:
            present[str(name)] = splits
    if config is None and len(present) <= 1:
        return next(iter(present.values()), {})
    config = config or configs.get_default_config_name()
    if config not in present:
        raise ConfigError(
            f"For {folder}, pass config= with one that its card has files for: {list(present)}."
        )
    return present[config]
