"""From paths, folders, globs and URLs to a list of files of one format."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from urllib.parse import unquote
from urllib.request import url2pathname

from trainhooks import ConfigError
from trainhooks.streams import Source

from .._formats.choice import open_files
from .._io.files import File, LocalFile, StoredFile, safe_name
from .._options import FILES, Options


def is_known_url(url: str) -> bool:
    import fsspec

    return url.partition("://")[0].partition("::")[0] in fsspec.available_protocols()


def open_paths(locations: Sequence[str], options: Options) -> Source:
    options.allow(FILES, "files")
    if not locations:
        raise ConfigError("The list of files is empty.")
    locations = [os.path.expanduser(_local(location)) for location in locations]
    if len(locations) == 1 and _was_saved_to_disk(locations[0]):
        from datasets import load_from_disk

        from .._datasets.objects import open_object

        return open_object(load_from_disk(locations[0]), options)
    listed = [_list(location, options) for location in locations]
    beside = [file for _, found in listed for file in found]
    return open_files([file for chosen, _ in listed for file in chosen], options, beside)


def _local(location: str) -> str:
    path = location.removeprefix("file://")
    return path if path == location or os.path.exists(path) or glob.glob(path) else url2pathname(path)


def _was_saved_to_disk(folder: str) -> bool:
    def holds(*names: str) -> bool:
        return all(os.path.isfile(os.path.join(folder, name)) for name in names)

    return holds("dataset_dict.json") or holds("state.json", "dataset_info.json")


def _list(location: str, options: Options) -> tuple[list[File], list[File]]:
    """The files to read, and all that were found."""
    shown = safe_name(location)
    if "://" not in location:
        found, is_folder = _list_local(location)
    else:
        found, is_folder = _list_remote(location, options)
        if not found and unquote(location) != location:  # to a store, %20 is no space
            found, is_folder = _list_remote(unquote(location), options)
    if not found and not is_folder:
        raise FileNotFoundError(f"No file matches {shown}.")
    if is_folder:
        from .folders import data_in_folder, visible

        chosen = data_in_folder(found, shown, options)
        return [found[path] for path in chosen], [found[path] for path in visible(found)]
    if options.split or options.config:
        option = "split" if options.split else "config"
        raise ConfigError(
            f"{option}= chooses among the files of a folder, and {shown} is not one. Leave it out."
        )
    files = [found[path] for path in sorted(found)]
    return files, files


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
    import fsspec

    from .._io.urls import Opener, list_hub_path

    if url.startswith("hf://datasets/"):
        return list_hub_path(url, options)
    opener, storage = Opener(options), options.storage_options or {}
    if url.startswith(("http://", "https://")):
        return {"": opener.file(url, storage)}, False
    filesystem, path = fsspec.core.url_to_fs(url, **storage)
    is_folder = not glob.has_magic(path) and filesystem.isdir(path)
    entries = filesystem.find(path, detail=True) if is_folder else filesystem.glob(path, detail=True)
    return {
        name.removeprefix(path).lstrip("/") if is_folder else name: opener.cached(
            StoredFile(url, storage, name, entry["size"])
        )
        for name, entry in entries.items()
        if entry["type"] != "directory"
    }, is_folder
