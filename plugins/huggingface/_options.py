"""The options of `read_dataset` that find and decode data."""

from __future__ import annotations

import codecs
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import pyarrow as pa

from trainhooks import ConfigError
from trainhooks.streams import StreamOptions

from ._json_type import JSON_VALUES

FORMATS = ("parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "webdataset", "imagefolder")
MAX_RETRIES = 100

EVERYWHERE = (*(option.name for option in fields(StreamOptions)), "retries", "cache", "cache_limit")
HUB = ("config", "split", "revision", "token", "converted")
CSV = ("encoding", "types", "delimiter", "decimal", "quotes", "skip_rows", "column_names")
JSON = ("encoding", "types", "json_field")
FILES = ("format", "config", "split", "token", "storage_options", *CSV, *JSON)
LOCATION = ("format", "storage_options", *HUB)


def _is_encoding(value: Any) -> bool:
    try:
        codecs.lookup(value)
        return bool("a".encode(value))
    except (LookupError, TypeError):
        return False


def _is_delimiter(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value.isascii() and value not in '"\r\n'


def _is_folder(value: Any) -> bool:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    return bool(path) and "://" not in path and not os.path.isfile(path)


def _is_token(value: Any) -> bool:
    # HTTP libraries quote a header that they refuse, so a stray newline would print the token.
    printable = isinstance(value, str) and value.isascii() and value.isprintable() and " " not in value
    return isinstance(value, bool) or (printable and bool(value))


@dataclass(frozen=True)
class Options(StreamOptions):
    retries: int = 6
    cache: str | os.PathLike[str] | None = None
    cache_limit: int | None = None

    config: str | None = None
    split: str | None = None
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    converted: bool = False

    format: str | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quotes: bool | None = None
    skip_rows: int | None = None
    column_names: Sequence[str] | None = None
    types: Mapping[str, Any] | None = None
    json_field: str | None = None

    checks: ClassVar[dict[str, Any]] = {
        **StreamOptions.checks,
        **dict.fromkeys(["config", "split", "revision", "json_field"], str),
        **dict.fromkeys(["converted", "quotes"], bool),
        **dict.fromkeys(["storage_options", "types"], dict),
        **dict.fromkeys(["retries", "skip_rows"], 0),
        "cache": (_is_folder, "the path of a local folder"),
        "cache_limit": 1,
        "column_names": list,
        "token": (_is_token, "an access token without spaces or line breaks, or False"),
        "format": (lambda value: value in FORMATS, f"one of {', '.join(FORMATS)}"),
        "encoding": (_is_encoding, "the name of a text encoding, such as 'cp1252'"),
        "delimiter": (_is_delimiter, "one ASCII character"),
        "decimal": (lambda value: value in (".", ","), "'.' or ','"),
    }
    aliases: ClassVar[dict[str, str]] = {
        **StreamOptions.aliases,
        "cache_dir": "cache",
        "sep": "delimiter",
        "dtype": "types",
        "field": "json_field",
        "subset": "config",
        "names": "column_names",
    }

    def __post_init__(self) -> None:
        if self.retries > MAX_RETRIES:
            raise ConfigError(f"retries may be at most {MAX_RETRIES}, not {self.retries}.")
        if self.cache_limit and self.cache is None:
            raise ConfigError("cache_limit has no effect without cache=.")
        if self.types:
            types = {column: _arrow_type(column, kind) for column, kind in self.types.items()}
            object.__setattr__(self, "types", types)

    def allow(self, names: Sequence[str], source: str) -> None:
        """Refuse an option that this kind of source would ignore."""
        for option in fields(self):
            if option.name not in (*EVERYWHERE, *names) and getattr(self, option.name) != option.default:
                raise ConfigError(f"The option {option.name!r} does not apply to {source}. Leave it out.")


def choose_split(splits: Collection[str], split: str | None, owner: str) -> str:
    if split is None and len(splits) == 1:
        return next(iter(splits))
    if split is None or split not in splits:
        problem = "has several splits" if split is None else f"has no split {split!r}"
        raise ConfigError(f"{owner} {problem}: pass split= with one of {list(map(str, splits))}.")
    return split


def _arrow_type(column: str, kind: Any) -> Any:
    if isinstance(kind, str) and kind == "json":
        return JSON_VALUES
    try:
        return kind if isinstance(kind, pa.DataType) else pa.type_for_alias(kind)
    except (TypeError, ValueError):
        raise ConfigError(
            f"types[{column!r}] must be an Arrow type or its name, such as 'string', 'float32' or "
            f"'json', not {kind!r}."
        ) from None
