"""From a Hub id to the files of one split, or to the dataset that its card describes."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from trainhooks import ConfigError
from trainhooks.streams import Source

from .._formats.choice import open_files
from .._formats.names import format_of
from .._io.files import File
from .._io.http import retrying
from .._io.urls import commit_of, list_hub_path, resolved_file
from .._options import CSV, HUB, JSON, Options, choose_split

CONVERTED_REVISION = "refs/convert/parquet"


def open_hub(repo: str, options: Options) -> Source:
    options.allow([*HUB, *CSV, *JSON], "a Hub dataset")
    if options.converted:
        return open_files(_converted_files(repo, options), options)
    import datasets

    from .._datasets.iterables import IterableSource

    # Asked first, and by us, for the true cause of a failure; and so that all reads see one commit.
    commit = commit_of(repo, options.revision, options)
    builder = retrying(
        lambda: datasets.load_dataset_builder(repo, options.config, revision=commit, token=options.token),
        repo,
        options.retries,
    )
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    split = choose_split(splits, options.split, repo)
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
    split = choose_split(configs[config], options.split, repo)
    if (config, split) in partial:
        raise ConfigError(
            f"The Hub has converted only part of {repo}, so its copy lacks rows. Leave out converted=True."
        )
    return configs[config][split]
