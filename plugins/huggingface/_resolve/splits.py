"""Which files of a folder make a split, by the conventions of the Hub."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from fsspec.utils import glob_translate

from trainhooks import ConfigError

from .._io.files import File
from .._io.names import SPLIT_WORDS, shared_depth, splits_named

Splits = dict[str, list[str]]

_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")


def splits_by_name(paths: Sequence[str], *, images: bool = False) -> Splits:
    """Empty if no name tells a split. Among images, `train` may well be a class, or a picture of one."""
    by_folder: Splits = defaultdict(list)
    for path in paths:
        by_folder[path.rpartition("/")[0]].append(path)
    shared = shared_depth(by_folder)
    splits: Splits = defaultdict(list)
    unplaced = []
    for folder, files in by_folder.items():
        names = folder.split("/")
        if images and splits_named(names[-1]) and not _are_splits(_siblings(folder, by_folder)):
            names.pop()
        # The outermost name decides. One that all files share tells none apart, and so comes last.
        named = next(filter(None, map(splits_named, names[shared:] + names[:shared])), ())
        for split in named:
            splits[split] += files
        unplaced += [] if named else files
    if not images or _are_splits([path.rpartition("/")[2] for path in unplaced]):
        for path in unplaced:
            shard = _SHARD.fullmatch(path.lower())
            for split in [shard[1]] if shard else splits_named(path.rpartition("/")[2]):
                splits[split].append(path)
    return dict(sorted(splits.items()))


def _siblings(folder: str, folders: Collection[str]) -> set[str]:
    """The names of this folder and those beside it."""
    parent = folder.removesuffix(posixpath.basename(folder))
    return {
        other.removeprefix(parent).partition("/")[0]
        for other in folders
        if other and other.startswith(parent)
    }


def _are_splits(names: Collection[str]) -> bool:
    """Whether the words for splits in these names are too many to be chance."""
    count = sum(map(bool, map(splits_named, names)))
    return 2 * count > len(names) or (count > 1 and 2 * count == len(names))


def own_name(split: str | None, splits: Splits) -> str | None:
    """The folder's own name for a split: `val` finds `validation`, and `train` a lone `train_sft`."""
    usual = SPLIT_WORDS.get(split or "")
    if usual is None or split in splits:
        return split
    meant = [name for name in splits if usual in splits_named(name)] if len(splits) > 1 else list(splits)
    is_lone = len(meant) == 1 and usual in (splits_named(meant[0]) or {"train"})
    return meant[0] if is_lone else usual if usual in splits else split


def splits_by_card(card: File | None, paths: Sequence[str], folder: str, config: str | None) -> Splits:
    """Empty without `configs` in a card. A partial download has only the splits whose files are there."""
    text = card.fetch(0, card.size).decode("utf-8-sig", "replace") if card else ""
    if "configs:" not in text and config is None:
        return {}
    import yaml
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard(text).data)
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the configs in README.md of {folder}: {error}") from error
    present: dict[str, Splits] = {}
    for name, settings in configs.items():
        base = posixpath.normpath(settings.get("data_dir") or ".") + "/"
        below = {path.removeprefix(base): path for path in paths if base == "./" or path.startswith(base)}
        if settings.get("data_files") is None:
            splits = splits_by_name(list(below)) or {"train": list(below)}
        else:
            patterns = sanitize_patterns(settings["data_files"])
            splits = {split: _matching(globs, below) for split, globs in patterns.items()}
        if any(splits.values()):
            present[str(name)] = {
                split: [below[one] for one in files] for split, files in splits.items() if files
            }
    if config is None and len(present) <= 1:
        return next(iter(present.values()), {})
    config = config or configs.get_default_config_name()
    if config not in present:
        raise ConfigError(
            f"For {folder}, pass config= with one that its card has files for: {list(present)}."
        )
    return present[config]


def _matching(globs: Sequence[str], paths: Mapping[str, str]) -> list[str]:
    pattern = re.compile("|".join(glob_translate(posixpath.normpath(glob)) for glob in globs))
    return list(filter(pattern.match, paths))
