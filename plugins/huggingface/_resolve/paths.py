"""From paths, folders, globs and URLs to a list of files of one format."""

import glob
import os
from collections.abc import Sequence
from urllib.parse import unquote
from urllib.request import url2pathname

from trainhooks import ConfigError
from trainhooks.streams import Source

from .._formats.choice import open_files
from .._io.files import File, safe_name
from .._options import FILES, Options
from .folders import data_in_folder, visible
from .listing import list_local, list_remote, list_zip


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
    marks = ["dataset_dict.json"], ["state.json", "dataset_info.json"]
    return any(all(os.path.isfile(os.path.join(folder, name)) for name in names) for names in marks)


def _list(location: str, options: Options) -> tuple[list[File], list[File]]:
    """The files to read, and all that were found."""
    shown = safe_name(location)
    found, is_folder = list_remote(location, options) if "://" in location else list_local(location)
    if not found and "://" in location and unquote(location) != location:  # to a store, %20 is no space
        found, is_folder = list_remote(unquote(location), options)
    if not found and not is_folder:
        raise FileNotFoundError(f"No file matches {shown}.")
    found = visible(found) if is_folder else dict(sorted(found.items()))
    if _is_all_in_zips({file.format for file in found.values()}, options):
        # The names of several zips may tell a split or a class. The folders above those of a glob do not.
        above = "." if is_folder else os.path.commonpath(list(found))
        for path in [path for path in found if found[path].format == "zip"]:
            archive = found.pop(path)
            prefix = f"{os.path.relpath(path, above)}/".removeprefix("./")
            found |= {prefix + inner: member for inner, member in list_zip(archive).items()}
        found = visible(found)
    elif not is_folder:
        if options.split or options.config:
            option = "split" if options.split else "config"
            raise ConfigError(
                f"{option}= chooses among the files of a folder, and {shown} is not one. Leave it out."
            )
        return list(found.values()), list(found.values())
    return data_in_folder(found, shown, options), list(found.values())


def _is_all_in_zips(kinds: set[str | None], options: Options) -> bool:
    """A zip is read as a folder, unless it may be what the files beside it were unpacked from."""
    if options.format == "imagefolder":
        return "zip" in kinds and "imagefolder" not in kinds
    return options.format is None and kinds - {None} == {"zip"}
