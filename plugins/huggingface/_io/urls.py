"""The files behind URLs. All listing of the Hub happens here, once; readers only fetch bytes."""

from __future__ import annotations

import glob
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import huggingface_hub
from huggingface_hub.utils import build_hf_headers

from trainhooks import ConfigError

from .._options import Options
from .files import File, LocalFile, StoredFile
from .http import HttpFile, get_json, retrying

_HUB_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?/?(.*)")


def commit_of(repo: str, revision: str | None, options: Options) -> str:
    url = f"{_endpoint()}/api/datasets/{repo}/revision/{quote(revision or 'main', safe='')}?expand=sha"
    name = f"the Hub dataset {repo}" + (f" at {revision}" if revision else " (no local path has that name)")
    return str(get_json(url, build_hf_headers(token=options.token), name, options.retries)["sha"])


def list_hub_path(url: str, options: Options) -> tuple[dict[str, File], bool]:
    """The files that an `hf://datasets/...` file, folder or glob stands for, and whether it is a folder."""
    parts = _HUB_URL.fullmatch(url)
    if parts is None:
        raise ConfigError(f"{url} is not of the form hf://datasets/owner/name[@revision]/path.")
    repo, path = parts[1], parts[3].rstrip("/")
    root = f"datasets/{repo}@{commit_of(repo, parts[2] and unquote(parts[2]), options)}"
    hub = huggingface_hub.HfFileSystem(endpoint=_endpoint(), token=options.token)
    target = f"{root}/{path}".rstrip("/")

    def listing() -> list[str]:
        names = hub.glob(target, detail=True) if glob.has_magic(path) else hub.find(target, detail=True)
        return [name for name, entry in names.items() if entry["type"] == "file"]

    names = retrying(listing, url, options.retries)
    is_folder = bool(names) and not glob.has_magic(path) and names != [target]
    files = {name: resolved_file(f"hf://{name}", options.token, {}, options.retries) for name in names}
    return {name.removeprefix(f"{target}/"): file for name, file in files.items()}, is_folder


def resolved_file(
    url: str, token: str | bool | None, storage: Mapping[str, Any] | None, retries: int
) -> File:
    """The file at an exact location. The token is looked up here, so that workers need none of their own."""
    if "://" not in url:
        return LocalFile(url)
    # The datasets library keeps these options by protocol.
    storage = (storage or {}).get(url.partition("://")[0], storage or {})
    if parts := _HUB_URL.fullmatch(url):
        repo, revision, path = parts[1], unquote(parts[2] or "main"), parts[3]
        endpoint = storage.get("endpoint") or _endpoint()
        direct = huggingface_hub.hf_hub_url(
            repo, path, repo_type="dataset", revision=revision, endpoint=endpoint
        )
        headers = build_hf_headers(token=storage.get("token", token))
        return HttpFile(direct, headers, retries, name=f"hf://datasets/{repo}/{path}")
    if url.startswith(("http://", "https://")) and not storage.keys() - {"headers", "hf"}:
        # The token goes to the Hub alone.
        headers = build_hf_headers(token=token) if url.startswith(f"{_endpoint()}/") else {}
        return HttpFile(url, {**headers, **storage.get("headers", {})}, retries)
    return StoredFile(url, storage)


def _endpoint() -> str:
    return str(huggingface_hub.constants.ENDPOINT)
