"""The options of `read_dataset` that find and decode data."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from trainhooks import ConfigError
from trainhooks.streams import StreamOptions
from trainhooks.support import Count, Rule, Text, Whole

from ._json_type import JSON_VALUES

FORMATS = ("parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "webdataset", "imagefolder", "tokens")

# The options that each kind of source takes.
EVERYWHERE = (*(option.name for option in fields(StreamOptions)), "retries", "cache", "cache_limit")
HUB = ("config", "split", "revision", "token", "converted")
CSV = ("encoding", "types", "delimiter", "decimal", "quotes", "skip_rows", "column_names")
JSON = ("encoding", "types", "json_field")
FILES = ("format", "config", "split", "token", "storage_options", "dtype", *CSV, *JSON)
LOCATION = ("format", "storage_options", *HUB)


def _is_encoding(name: str) -> bool:
    try:
        return bool("a".encode(name))
    except LookupError:
        return False


def _is_integer_type(dtype: Any) -> bool:
    try:
        return np.dtype(dtype).kind in "iu"
    except (TypeError, ValueError):
        return False


_RETRIES = Rule(lambda count: count <= 100, "a whole number from 0 to 100")
_FOLDER = Rule(
    lambda path: path and "://" not in os.fspath(path) and not os.path.isfile(path), "a local folder's path"
)
# HTTP libraries quote a header that they refuse, so a stray newline would print the token.
_TOKEN = Rule(lambda token: all("!" <= char <= "~" for char in token), "text without spaces or line breaks")
_FORMAT = Rule(FORMATS.__contains__, f"one of {', '.join(FORMATS)}")
_ENCODING = Rule(_is_encoding, "the name of a text encoding, such as 'cp1252'")
_DELIMITER = Rule(
    lambda text: len(text) == 1 and text.isascii() and text not in '"\r\n', "one ASCII character"
)
_NAMES = Rule(lambda names: 0 < len(set(names)) == len(names), "a list of distinct column names")
_DTYPE = Rule(_is_integer_type, "the type of a token id, such as 'uint16' (columns get theirs from types=)")


@dataclass(frozen=True)
class Options(StreamOptions):
    retries: Annotated[Whole, _RETRIES] = 6
    cache: Annotated[os.PathLike[str], _FOLDER] | None = None
    cache_limit: Count | None = None

    config: Text | None = None
    split: Text | None = None
    revision: Text | None = None
    token: Annotated[Text, _TOKEN] | bool | None = field(default=None, repr=False)
    converted: bool = False

    format: Annotated[str, _FORMAT] | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    encoding: Annotated[str, _ENCODING] | None = None
    delimiter: Annotated[str, _DELIMITER] | None = None
    decimal: Literal[".", ","] | None = None
    quotes: bool | None = None
    skip_rows: Whole | None = None
    column_names: Annotated[Sequence[str], _NAMES] | None = None
    types: Mapping[str, Any] | None = None
    json_field: Text | None = None
    dtype: Annotated[Any, _DTYPE] = None

    aliases: ClassVar[dict[str, str]] = {
        **StreamOptions.aliases,
        "cache_dir": "cache",
        "sep": "delimiter",
        "field": "json_field",
        "subset": "config",
        "names": "column_names",
    }

    def __post_init__(self) -> None:
        if self.cache_limit and self.cache is None:
            raise ConfigError("cache_limit has no effect without cache=.")
        # Saved positions hold a hash of these two, in just this form.
        if self.column_names:
            object.__setattr__(self, "column_names", list(self.column_names))
        if self.types:
            types = {column: _arrow_type(column, kind) for column, kind in self.types.items()}
            object.__setattr__(self, "types", types)

    def allow(self, names: Sequence[str], source: str) -> None:
        """Refuse an option that this kind of source would ignore."""
        for option in fields(self):
            if option.name not in (*EVERYWHERE, *names) and getattr(self, option.name) != option.default:
                raise ConfigError(f"The option {option.name!r} does not apply to {source}. Leave it out.")

    def wants(self, column: str) -> bool:
        return self.columns is None or column in self.columns


def choose_split(splits: Collection[str], split: str | None, owner: str) -> str:
    if split is None and len(splits) == 1:
        return next(iter(splits))
    if split is None or split not in splits:
        problem = "has several splits" if split is None else f"has no split {split!r}"
        raise ConfigError(f"{owner} {problem}: pass split= with one of {list(map(str, splits))}.")
    return split


def _arrow_type(column: str, kind: Any) -> Any:
    try:
        if isinstance(kind, pa.DataType):
            return kind
        return JSON_VALUES if kind == "json" else pa.type_for_alias(kind)
    except (TypeError, ValueError):
        raise ConfigError(
            f"types[{column!r}] must be an Arrow type or its name, such as 'string', 'float32' or "
            f"'json', not {kind!r}."
        ) from None
