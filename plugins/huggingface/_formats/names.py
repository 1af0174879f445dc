"""The format that a file's name shows."""

import re

from .._io.files import safe_name

# A folder is read as text, tars or images only if it holds none of these.
TABLE_FORMATS = ("parquet", "arrow", "jsonl", "json", "csv", "tsv")

_SUFFIX = re.compile(r"\.(\w+?)(\.(gz|gzip|bz2|xz|zst|zstd|lz4|zip))?$")
_SUFFIXES = {
    "parquet": "parquet parq pq",
    "arrow": "arrow feather ipc",
    "jsonl": "jsonl ndjson",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "text": "txt",
    "webdataset": "tar tgz",
    "imagefolder": "jpg jpeg png webp bmp gif tif tiff avif jp2 ppm pgm",
}
_FORMATS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def format_of(location: str) -> str | None:
    name = (safe_name(location) if "://" in location else location).lower()
    found = _SUFFIX.search(name.rpartition("/")[2])
    return found and _FORMATS.get(found[1])
