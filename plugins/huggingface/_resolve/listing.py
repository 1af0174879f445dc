"""The files behind a path, a glob or a URL.

A folder's files are listed by their paths below it. An empty subfolder is listed too, with a slash at
its end, since it may be a class of images.
"""

import glob
import os
from collections.abc import Callable
from functools import partial
from typing import Any
from zipfile import BadZipFile

import fsspec

from trainhooks import get_logger

from .._io.files import EDGE_BYTES, File, LocalFile, StoredFile, connected, safe_name, store_of
from .._io.names import SPLIT_WORDS
from .._options import Options

log = get_logger(__name__)

Listing = tuple[dict[str, File], bool]  # the files, and whether they are a folder's


def list_local(location: str) -> Listing:
    # A broken link stays in the list, to be reported rather than passed over.
    if not os.path.isdir(location):
        paths = [location] if os.path.exists(location) else glob.glob(_escaped(location), recursive=True)
        return {path: LocalFile(os.path.abspath(path)) for path in paths if not os.path.isdir(path)}, False
    root = os.path.join(os.path.abspath(location), "")
    paths = [f"{name}/" for name in _classes_of_other_splits(root[:-1])]
    walk = os.walk(
        root, onerror=lambda error: log.warning("a folder is left out", cause=str(error)), followlinks=True
    )
    for folder, subfolders, names in walk:
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        below = os.path.join(folder, "").removeprefix(root)
        paths += [below + name for name in names]
        if not subfolders and all(name.startswith(".") for name in names):
            paths.append(below)
    return {path: LocalFile(root + path) for path in paths if path}, True


def _classes_of_other_splits(folder: str) -> set[str]:
    """Those that `data/train` has and `data/val` lacks, since git and most copies drop an empty folder."""
    parent, name = os.path.split(folder)
    if name.lower() not in SPLIT_WORDS:
        return set()
    own = set(glob.glob("*/", root_dir=folder))
    siblings = [
        os.path.join(parent, one)
        for one in glob.glob("*/", root_dir=parent)
        if one[:-1].lower() in SPLIT_WORDS
    ]
    theirs = [set(glob.glob("*/", root_dir=sibling)) for sibling in siblings]
    return {name[:-1] for names in theirs if own and own < names for name in names - own}


def _escaped(pattern: str) -> str:
    """Brackets in the name of a folder that exists are no part of the pattern."""
    folder = os.path.dirname(pattern)
    while folder != os.path.dirname(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return glob.escape(folder) + pattern[len(folder) :]


def list_remote(url: str, options: Options) -> Listing:
    from .._io.urls import Opener, list_hub_path

    if url.startswith("hf://datasets/"):
        return list_hub_path(url, options)
    opener = Opener(options)
    storage = options.storage_options or {}
    if url.startswith(("http://", "https://")):
        return {os.path.basename(safe_name(url)): opener.file(url, storage)}, False
    store, path = fsspec.core.url_to_fs(url, **storage)
    found, is_folder = _list_store(partial(store_of, url, storage), path, store.unstrip_protocol)
    return {key: opener.cached(file) for key, file in found.items()}, is_folder


def list_zip(archive: File) -> dict[str, File]:
    found, _ = _list_store(partial(_zip_store, archive), "", lambda path: f"{archive.name}/{path}")
    return found


def _zip_store(archive: File) -> Any:
    try:
        return fsspec.filesystem("zip", fo=archive.buffered(EDGE_BYTES))
    except BadZipFile as error:
        archive.refuse_pointer(archive.fetch(0, 64))
        raise ValueError(f"Cannot read {archive.name}: {error}. It may be cut short.") from error


def _list_store(connect: Callable[[], Any], root: str, name_of: Callable[[str], str]) -> Listing:
    store = connected(connect, os.getpid())
    is_folder = not glob.has_magic(root) and store.isdir(root)
    entries = store.find(root, withdirs=True, detail=True) if is_folder else store.glob(root, detail=True)
    parents = {path.rpartition("/")[0] for path in entries}
    found: dict[str, File] = {}
    for path, entry in entries.items():
        is_file = entry["type"] != "directory"
        if is_file or (is_folder and path not in parents):
            name = safe_name(path) if "://" in path else name_of(path)  # behind a cache, a path is a URL
            key = path.removeprefix(root).lstrip("/") if is_folder else path
            slash = "" if is_file else "/"
            found[key + slash] = StoredFile(connect, path, name + slash, entry["size"])
    return found, is_folder
