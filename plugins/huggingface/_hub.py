"""Finds a Hub dataset's files. All listing happens here, once; readers only fetch bytes by URL."""

from __future__ import annotations

import dataclasses
import glob
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

import huggingface_hub
from huggingface_hub.utils import build_hf_headers

from trainhooks import ConfigError

from ._files import File, LocalFile, StoredFile
from ._http import HttpFile, get_json, retrying
from ._options import CSV, HUB, JSON, Options
from ._paths import choose_split, format_of, open_files
from ._pieces import Source

CONVERTED_REVISION = "refs/convert/parquet"

_HUB_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?/?(.*)")


def open_hub(repo: str, options: Options) -> Source:
    options.allow([*HUB, *CSV, *JSON], "a Hub dataset")
    if options.converted:
        return open_files(_converted_files(repo, options), options)
    import datasets

    from ._iterables import IterableSource

    # Asked first, and by us, for the true cause of a failure; and so that all reads see one commit.
    commit = _commit(repo, options.revision, options)
    builder = retrying(
        lambda: datasets.load_dataset_builder(repo, options.config, revision=commit, token=options.token),
        repo,
        options.retries,
    )
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    split = choose_split({name: name for name in splits}, options.split, repo)
    if _is_just_files(builder) and all(map(format_of, splits[split])):
        return open_files(
            [resolved_file(url, options.token, {}, options.retries) for url in splits[split]], options
        )
    options.allow(HUB, "a Hub dataset whose card says how to read it")
    return IterableSource(builder.as_streaming_dataset(split), options.columns, options.retries)


def _is_just_files(builder: Any) -> bool:
    """Whether the dataset's card adds nothing to what its files say."""
    if builder.info.features is not None or builder.name not in ("parquet", "arrow", "csv", "json"):
        return False
    about_files = ("name", "version", "data_dir", "data_files", "description")
    default = type(builder.config)()
    told = {
        field.name: value
        for field in dataclasses.fields(default)
        if field.name not in about_files
        and (value := getattr(builder.config, field.name)) != getattr(default, field.name)
    }
    return told in ({}, {"sep": "\t"})


def _commit(repo: str, revision: str | None, options: Options) -> str:
    url = f"{_endpoint()}/api/datasets/{repo}/revision/{quote(revision or 'main', safe='')}?expand=sha"
    name = f"the Hub dataset {repo}" + (f" at {revision}" if revision else " (no local path has that name)")
    return str(get_json(url, build_hf_headers(token=options.token), name, options.retries)["sha"])


def _converted_files(repo: str, options: Options) -> list[File]:
    if options.revision:
        raise ConfigError("The Hub converts only a dataset's main branch. Leave out revision= or converted=.")
    found, _ = list_hub_path(f"hf://datasets/{repo}@{CONVERTED_REVISION}", options)
    configs: dict[str, dict[str, list[File]]] = {}
    partial = set()
    for path in sorted(found):
        if parts := re.fullmatch(r"(.+)/(partial-|partial/)?([^/]+?)(?:-part\d+)?/[^/]+\.parquet", path):
            config = parts[1].removesuffix("/partial")
            configs.setdefault(config, {}).setdefault(parts[3], []).append(found[path])
            if parts[2] or config != parts[1]:
                partial.add((config, parts[3]))
    config = options.config or (next(iter(configs)) if len(configs) == 1 else "default")
    if config not in configs:
        raise ConfigError(f"For the converted copy of {repo}, pass config= with one of {list(configs)}.")
    split = choose_split({name: name for name in configs[config]}, options.split, repo)
    if (config, split) in partial:
        raise ConfigError(
            f"The Hub has converted only part of {repo}, so its copy lacks rows. Leave out converted=True."
        )
    return configs[config][split]


def list_hub_path(url: str, options: Options) -> tuple[dict[str, File], bool]:
    """The files that an `hf://datasets/...` file, folder or glob stands for, and whether it is a folder."""
    parts = _HUB_URL.fullmatch(url)
    if parts is None:
        raise ConfigError(f"{url} is not of the form hf://datasets/owner/name[@revision]/path.")
    repo, path = parts[1], parts[3].rstrip("/")
    root = f"datasets/{repo}@{_commit(repo, parts[2] and unquote(parts[2]), options)}"
    hub = huggingface_hub.HfFileSystem(endpoint=_endpoint(), token=options.token)
    target = f"{root}/{path}".rstrip("/")

    def listing() -> list[str]:
        names = hub.glob(target, detail=True) if glob.has_magic(path) else hub.find(target, detail=True)
        return [name for name, entry in names.items() if entry["type"] == "file"]

    names = retrying(listing, url, options.retries)
    is_folder = bool(names) and not glob.has_magic(path) and names != [target]
    files = {name: resolved_file(f"hf://{name}", options.token, {}, options.retries) for name in names}
    return {name.removeprefix(f"{target}/"): file for name, file in files.items()}, is_folder


def web_file(url: str, options: Options) -> File:
    return resolved_file(url, options.token, options.storage_options or {}, options.retries)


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
