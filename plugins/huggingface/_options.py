"""The options of `read_dataset`, checked."""

from __future__ import annotations

import codecs
import difflib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from trainhooks import ConfigError

FORMATS = ("parquet", "arrow", "jsonl", "json", "csv", "tsv")
MAX_RETRIES = 100

STREAM = ("batch_size", "shuffle", "seed", "columns", "name", "shuffle_window", "drop_last", "retries")
HUB = ("config", "split", "revision", "token", "converted")
CSV = ("encoding", "types", "delimiter", "decimal", "quotes", "skip_rows", "column_names")
JSON = ("encoding", "types", "json_field")
FILES = ("format", "split", "token", "storage_options", *CSV, *JSON)
LOCATION = ("format", "storage_options", *HUB)


@dataclass(frozen=True)
class Options:
    batch_size: int | None = None
    shuffle: bool = False
    seed: int = 0
    columns: Sequence[str] | None = None
    name: str | None = None
    shuffle_window: int | None = None
    drop_last: bool = False
    retries: int = 6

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

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        for name in given:
            if name not in _CHECKS:
                nearest = _ALIASES.get(name) or next(iter(difflib.get_close_matches(name, _CHECKS, 1)), None)
                hint = f"Did you mean {nearest!r}?" if nearest else f"Its options are {', '.join(_CHECKS)}."
                raise ConfigError(f"read_dataset has no option {name!r}. {hint}")
        options = cls(**{name: _checked(name, value) for name, value in given.items() if value is not None})
        if options.shuffle_window and not options.shuffle:
            raise ConfigError("shuffle_window has no effect without shuffle=True.")
        return options

    def allow(self, names: Sequence[str], source: str) -> None:
        """Refuse an option that this kind of source would ignore."""
        for option in fields(self):
            if option.name not in (*STREAM, *names) and getattr(self, option.name) != option.default:
                raise ConfigError(f"The option {option.name!r} does not apply to {source}. Leave it out.")


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)


def _checked(name: str, value: Any) -> Any:
    check = _CHECKS[name]
    if isinstance(check, int):
        number = whole_number(name, value, check)
        if name == "retries" and number > MAX_RETRIES:
            raise ConfigError(f"retries may be at most {MAX_RETRIES}, not {number}.")
        return number
    accepts, wanted = check
    if not accepts(value):
        shown = f"a {type(value).__name__}" if name in ("token", "storage_options") else repr(value)
        raise ConfigError(f"{name} must be {wanted}, not {shown}.")
    if name == "types":
        return {column: _arrow_type(column, kind) for column, kind in value.items()}
    return dict(value) if isinstance(value, Mapping) else list(value) if accepts is _are_names else value


def _arrow_type(column: str, kind: Any) -> Any:
    import pyarrow as pa

    try:
        return kind if isinstance(kind, pa.DataType) else pa.type_for_alias(kind)
    except (TypeError, ValueError):
        raise ConfigError(
            f"types[{column!r}] must be an Arrow type or its name, such as 'string', 'int64' or "
            f"'float32', not {kind!r}."
        ) from None


def _are_names(value: Any) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return is_list and all(isinstance(name, str) for name in value) and 0 < len(set(value)) == len(value)


def _is_encoding(value: Any) -> bool:
    try:
        codecs.lookup(value)
        return bool("a".encode(value))
    except (LookupError, TypeError):
        return False


def _is_delimiter(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value.isascii() and value not in '"\r\n'


def _is_token(value: Any) -> bool:
    # HTTP libraries quote a header that they refuse, so a stray newline would print the token.
    printable = isinstance(value, str) and value.isascii() and value.isprintable() and " " not in value
    return isinstance(value, bool) or (printable and bool(value))


_FLAG = (lambda value: isinstance(value, bool), "True or False")
_TEXT = (lambda value: isinstance(value, str) and value != "", "a string that is not empty")
_NAMES = (_are_names, "a list of distinct column names")
_MAPPING = (lambda value: isinstance(value, Mapping), "a dict")

# A number stands for "a whole number of at least this".
_CHECKS: dict[str, Any] = {
    "batch_size": 1,
    "shuffle": _FLAG,
    "seed": 0,
    "columns": _NAMES,
    "name": _TEXT,
    "shuffle_window": 1,
    "drop_last": _FLAG,
    "retries": 0,
    "config": _TEXT,
    "split": _TEXT,
    "revision": _TEXT,
    "token": (_is_token, "an access token without spaces or line breaks, or False"),
    "converted": _FLAG,
    "format": (lambda value: value in FORMATS, f"one of {', '.join(FORMATS)}"),
    "storage_options": _MAPPING,
    "encoding": (_is_encoding, "the name of a text encoding, such as 'cp1252'"),
    "delimiter": (_is_delimiter, "one ASCII character"),
    "decimal": (lambda value: value in (".", ","), "'.' or ','"),
    "quotes": _FLAG,
    "skip_rows": 0,
    "column_names": _NAMES,
    "types": _MAPPING,
    "json_field": _TEXT,
}

# What datasets, pandas and torch call the same things.
_ALIASES = {
    "sep": "delimiter",
    "dtype": "types",
    "field": "json_field",
    "buffer_size": "shuffle_window",
    "subset": "config",
    "names": "column_names",
}
