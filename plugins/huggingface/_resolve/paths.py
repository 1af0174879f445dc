"""From paths, folders, globs and URLs to a list of files of one format."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping, Sequence

from trainhooks import ConfigError, get_logger
from trainhooks.streams import Source

from .._formats.choice import open_files
from .._formats.names import format_of
from .._io.files import File, LocalFile, StoredFile, safe_name
from .._options import FILES, Options, choose_split

log = get_logger(__name__)

_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")


def is_known_url(url: str) -> bool:
    import fsspec

    return url.partition("://")[0].partition("::")[0] in fsspec.available_protocols()


def open_paths(locations: Sequence[str], options: Options) -> Source:
    options.allow(FILES, "files")
    if not locations:
        raise ConfigError("The list of files is empty.")
    locations = [os.path.expanduser(location.removeprefix("file://")) for location in locations]
    if len(locations) == 1 and _was_saved_to_disk(locations[0]):
        from datasets import load_from_disk

        from .._datasets.objects import open_object

        return open_object(load_from_disk(locations[0]), options)
    return open_files([file for location in locations for file in _list(location, options)], options)


def _was_saved_to_disk(folder: str) -> bool:
    def holds(*names: str) -> bool:
        return all(os.path.isfile(os.path.join(folder, name)) for name in names)

    return holds("dataset_dict.json") or holds("state.json", "dataset_info.json")


def _list(location: str, options: Options) -> list[File]:
    shown = safe_name(location)
    if location.startswith(("http://", "https://")):
        from .._io.urls import resolved_file

        file = resolved_file(location, options.token, options.storage_options, options.retries)
        found, is_folder = {"": file}, False
    elif "://" in location:
        found, is_folder = _list_remote(location, options)
    else:
        found, is_folder = _list_local(location)
    if not found and not is_folder:
        raise FileNotFoundError(f"No file matches {shown}.")
    if is_folder:
        return _data_in_folder(found, shown, options)
    if options.split:
        raise ConfigError(
            f"split= chooses among the files of a folder, and {shown} is not one. Leave it out."
        )
    return [found[path] for path in sorted(found)]


def _list_local(location: str) -> tuple[dict[str, File], bool]:
    if os.path.isdir(location):
        below = glob.glob("**", root_dir=location, recursive=True)
        paths = {path.replace(os.sep, "/"): os.path.join(location, path) for path in below}
    else:
        matches = [location] if os.path.exists(location) else glob.glob(_escaped(location), recursive=True)
        paths = {path: path for path in matches}
    # A broken link stays in the list, to be reported rather than passed over.
    files: dict[str, File] = {key: LocalFile(path) for key, path in paths.items() if not os.path.isdir(path)}
    return files, os.path.isdir(location)


def _escaped(pattern: str) -> str:
    """Brackets in the name of a folder that exists are no part of the pattern."""
    folder = os.path.dirname(pattern)
    while folder != os.path.dirname(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return glob.escape(folder) + pattern[len(folder) :]


def _list_remote(url: str, options: Options) -> tuple[dict[str, File], bool]:
    if url.startswith("hf://datasets/"):
        from .._io.urls import list_hub_path

        return list_hub_path(url, options)
    import fsspec

    storage = options.storage_options or {}
    filesystem, path = fsspec.core.url_to_fs(url, **storage)
    is_folder = not glob.has_magic(path) and filesystem.isdir(path)
    entries = filesystem.find(path, detail=True) if is_folder else filesystem.glob(path, detail=True)
    # What comes before and after the path, such as a host, must stay in each file's URL.
    before, found, after = url.partition(path.strip("/"))
    if not found:
        before, after = f"{url.partition('://')[0]}://", ""
    return {
        name.removeprefix(path).lstrip("/") if is_folder else name: StoredFile(
            before + name.lstrip("/") + after.lstrip("/"), storage, entry["size"]
        )
        for name, entry in entries.items()
        if entry["type"] != "directory"
    }, is_folder


def _data_in_folder(found: Mapping[str, File], folder: str, options: Options) -> list[File]:
    visible = sorted(path for path in found if not re.search(r"(^|/)[._]", path))
    paths = [path for path in visible if format_of(path) and not path.endswith(_NOT_DATA)]
    if options.format:
        paths = [path for path in paths if format_of(path) == options.format] or visible
    if not paths:
        raise FileNotFoundError(
            f"{folder} holds no Parquet, Arrow, JSON, CSV or TSV file. For other names pass format=; for "
            "images or audio pass what datasets.load_dataset gives."
        )
    if any(re.search(r"[^/=]+=[^/]*/", path) for path in paths):
        log.warning("values in folder names such as key=value are not read as columns", folder=folder)
    splits = {
        split: matching
        for split, words in _SPLITS.items()
        if (matching := [path for path in paths if re.search(rf"(^|[^a-z])({words})[^a-z]", path.lower())])
    }
    # Reading training and test files as one would go unnoticed.
    if options.split or len(splits) > 1:
        named = next(
            (name for name, words in _SPLITS.items() if options.split in words.split("|")), options.split
        )
        splits = splits or {"train": paths}
        paths = splits[choose_split(splits, named, folder)]
    return [found[path] for path in paths]
