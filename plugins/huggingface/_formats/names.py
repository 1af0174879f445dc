"""The format that a file's name shows."""

import re

from .._io.files import safe_name

_SUFFIX = re.compile(
    r"\.(parquet|parq|pq|arrow|feather|ipc|jsonl|ndjson|json|csv|tsv|tab)(\.(gz|gzip|bz2|xz|zst|zstd|lz4|zip))?$"
)
_FORMATS = {
    "parq": "parquet",
    "pq": "parquet",
    "feather": "arrow",
    "ipc": "arrow",
    "ndjson": "jsonl",
    "tab": "tsv",
}


def format_of(location: str) -> str | None:
    found = _SUFFIX.search((safe_name(location) if "://" in location else location).lower())
    return found and _FORMATS.get(found[1], found[1])
