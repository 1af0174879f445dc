"""The files behind URLs. All listing of the Hub happens here, once; readers only fetch bytes."""

import glob
import json
import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from fsspec.core import url_to_fs
from huggingface_hub import HfFileSystem, constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from trainhooks import ConfigError

from .._options import Options
from .cache import Cache
from .files import File, LocalFile, StoredFile, digest, safe_name, store_of
from .http import HttpFile, PinnedFile, get_json, retrying

NOTES_BYTES = 1 << 30

_HUB_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?/?(.*)")


def commit_of(repo: str, revision: str | None, options: Options) -> str:
    url = f"{constants.ENDPOINT}/api/datasets/{repo}/revision/{quote(revision or 'main', safe='')}?expand=sha"
    name = f"the Hub dataset {repo}" + (f" at {revision}" if revision else " (no local path has that name)")
    ask = partial(get_json, url, build_hf_headers(token=options.token))
    return str(retrying(ask, name, options.retries)["sha"])


def list_hub_path(url: str, options: Options) -> tuple[dict[str, File], bool]:
    """The files that an `hf://datasets/...` file, folder or glob stands for, and whether it is a folder."""
    parts = _HUB_URL.fullmatch(url)
    if parts is None:
        raise ConfigError(f"{url} is not of the form hf://datasets/owner/name[@revision]/path.")
    repo = parts[1]
    path = parts[3].rstrip("/")
    root = f"datasets/{repo}@{commit_of(repo, parts[2] and unquote(parts[2]), options)}"
    target = f"{root}/{path}".rstrip("/")
    opener = Opener(options)

    def listing() -> dict[str, int]:
        hub = HfFileSystem(endpoint=constants.ENDPOINT, token=options.token)
        names = hub.glob(target, detail=True) if glob.has_magic(path) else hub.find(target, detail=True)
        # Older clients describe a single file as `{}`.
        entries = {name: entry or hub.info(name) for name, entry in names.items()}
        return {name: entry["size"] for name, entry in entries.items() if entry["type"] == "file"}

    sizes = opener.listed(listing, url, target)
    is_folder = bool(sizes) and not glob.has_magic(path) and list(sizes) != [target]
    return {
        name.removeprefix(f"{target}/"): opener.file(f"hf://{name}", size=size)
        for name, size in sizes.items()
    }, is_folder


class Opener:
    """Makes the files of one stream, which share its caches."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._cache = None if options.cache is None else Cache(options.cache, options.cache_limit)
        self._notes = self._cache or Cache(constants.HF_ASSETS_CACHE, NOTES_BYTES)

    def listed(self, listing: Callable[[], Any], name: str, *about: object) -> Any:
        """What `listing` gives, as JSON. One process asks the Hub, so `about` must name a commit."""

        def make() -> bytes:
            return json.dumps(retrying(listing, name, self.options.retries)).encode()

        return json.loads(self._notes.once(digest(constants.ENDPOINT, *about), make))

    def file(
        self,
        url: str,
        storage: Mapping[str, Any] | None = None,
        token: str | bool | None = None,
        size: int | None = None,
    ) -> File:
        """The file at an exact location. The token is looked up here, so that workers need none."""
        if "://" not in url:
            return LocalFile(os.path.abspath(url))
        token = self.options.token if token is None else token
        # The datasets library keeps these options by protocol.
        storage = (storage or {}).get(url.partition("://")[0], storage or {})
        parts = _HUB_URL.fullmatch(url)
        if parts:
            repo, revision, path = parts.groups("main")
            endpoint = storage.get("endpoint") or constants.ENDPOINT
            direct = hf_hub_url(
                repo, path, repo_type="dataset", revision=unquote(revision), endpoint=endpoint
            )
            headers = build_hf_headers(token=storage.get("token", token))
            kind = PinnedFile if re.fullmatch(r"[0-9a-f]{40}", revision) else HttpFile
            return self.cached(
                kind(direct, headers, self.options.retries, f"hf://datasets/{repo}/{path}", size)
            )
        if url.startswith(("http://", "https://")) and not storage.keys() - {"headers", "hf"}:
            # The token goes to the Hub alone.
            headers = build_hf_headers(token=token) if url.startswith(f"{constants.ENDPOINT}/") else {}
            headers |= storage.get("headers", {})
            return self.cached(HttpFile(url, headers, self.options.retries, safe_name(url)))
        _, path = url_to_fs(url, **storage)
        return self.cached(StoredFile(partial(store_of, url, storage), path, safe_name(url)))

    def cached(self, file: File) -> File:
        file.cache = self._cache
        file.notes = self._notes
        return file
