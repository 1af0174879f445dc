"""From a Hub id to the files of one split, or to the dataset that its card describes."""

import dataclasses
import re
from typing import Any

import datasets
import yaml
from datasets.data_files import DataFilesDict, DataFilesList
from huggingface_hub import HfFileSystem, constants

from trainhooks import ConfigError
from trainhooks.streams import Source

from .._datasets.internals import builder_class
from .._datasets.iterables import open_iterable
from .._formats.choice import open_files
from .._io.files import File
from .._io.names import TABLE_FORMATS, format_of
from .._io.urls import Opener, commit_of, list_hub_path
from .._options import CSV, HUB, JSON, Options, choose_split

_CONVERTED_PATH = re.compile(
    r"(?P<config>.+?)/(?P<partial>partial[-/])?(?P<split>[^/]+?)(?:-part\d+)?/[^/]+\.parquet"
)


def open_hub(repo: str, options: Options) -> Source:
    options.allow([*HUB, *CSV, *JSON], "a Hub dataset")
    if options.converted:
        return open_files(_converted_files(repo, options), options)
    # Asked first, and by us, for the true cause of a failure; and so that all reads see one commit.
    commit = commit_of(repo, options.revision, options)
    opener = Opener(options)
    about = repo, commit, options.config, datasets.__version__
    card = opener.listed(lambda: _read_card(repo, commit, options), repo, *about)
    split = choose_split(card["splits"], options.split, repo)
    urls = card["splits"][split]
    if _is_just_files(card) and all(format_of(url.partition("?")[0]) in TABLE_FORMATS for url in urls):
        sizes = opener.listed(lambda: _sizes(urls, options), repo, *about, split)
        return open_files([opener.file(url, size=sizes.get(url)) for url in urls], options)
    options.allow(HUB, "a Hub dataset whose card says how to read it")
    return open_iterable(_builder(card, repo, options).as_streaming_dataset(split), opener)


def _read_card(repo: str, commit: str, options: Options) -> dict[str, Any]:
    """All that the library finds out about a dataset, as plain data that other ranks can use."""
    builder = datasets.load_dataset_builder(repo, options.config, revision=commit, token=options.token)
    config = builder.config
    default = type(config)()
    settings = {
        field.name: getattr(config, field.name)
        for field in dataclasses.fields(default)
        if field.name not in ("name", "version", "data_dir", "data_files", "description")
        and getattr(config, field.name) != getattr(default, field.name)
    }
    features = [settings.pop("features", None), builder.info.features]
    return {
        "builder": builder.name,
        "splits": {str(split): list(urls) for split, urls in config.data_files.items()},
        "features": [one and one.to_dict() for one in features],
        "told": yaml.safe_dump(settings),  # it came from YAML, which has more types than JSON
    }


def _builder(card: dict[str, Any], repo: str, options: Options) -> Any:
    configured, described = (one and datasets.Features.from_dict(one) for one in card["features"])
    files = {split: DataFilesList(urls, [()] * len(urls)) for split, urls in card["splits"].items()}
    return builder_class(card["builder"])(
        data_files=DataFilesDict(files),
        features=configured,
        info=datasets.DatasetInfo(features=described),
        repo_id=repo,
        token=options.token,
        **yaml.safe_load(card["told"]),
    )


def _is_just_files(card: dict[str, Any]) -> bool:
    """Whether the dataset's card adds nothing to what its files say."""
    plain = card["builder"] in ("parquet", "arrow", "csv", "json") and not any(card["features"])
    return plain and yaml.safe_load(card["told"]) in ({}, {"sep": "\t"})


def _sizes(urls: list[str], options: Options) -> dict[str, int]:
    """From the listing that the Hub's library has just made, and still holds."""
    hub = HfFileSystem(endpoint=constants.ENDPOINT, token=options.token)
    folders = {url.rpartition("/")[0] for url in urls if url.startswith("hf:")}
    return {f"hf://{one['name']}": one["size"] for folder in folders for one in hub.ls(folder, detail=True)}


def _converted_files(repo: str, options: Options) -> list[File]:
    if options.revision:
        raise ConfigError("The Hub converts only a dataset's main branch. Leave out revision= or converted=.")
    found, _ = list_hub_path(f"hf://datasets/{repo}@refs/convert/parquet", options)
    parsed = [parts for parts in map(_CONVERTED_PATH.fullmatch, sorted(found)) if parts]
    configs = list(dict.fromkeys(parts["config"] for parts in parsed))
    config = options.config or (configs[0] if len(configs) == 1 else "default")
    if config not in configs:
        raise ConfigError(f"For the converted copy of {repo}, pass config= with one of {configs}.")
    splits = dict.fromkeys(parts["split"] for parts in parsed if parts["config"] == config)
    split = choose_split(splits, options.split, repo)
    chosen = [parts for parts in parsed if parts.group("config", "split") == (config, split)]
    if any(parts["partial"] for parts in chosen):
        raise ConfigError(
            f"The Hub has converted only part of {repo}, so its copy lacks rows. Leave out converted=True."
        )
    return [found[parts.string] for parts in chosen]
