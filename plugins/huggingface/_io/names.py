"""What the names of files and folders tell. Tests hold the lists here to those of `datasets`.

To take them from there would cost every job that library's import, which takes seconds.
"""

import re
from collections.abc import Collection
from itertools import takewhile

# A folder is read as text, tars or images only if it holds none of these.
TABLE_FORMATS = ("parquet", "arrow", "jsonl", "json", "csv", "tsv")

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}

_COMPRESSIONS = {"gz", "gzip", "bz2", "xz", "zst", "zstd", "lz4", "zip"}
_SUFFIXES = {
    "parquet": "parquet parq pq",
    "arrow": "arrow feather ipc",
    "jsonl": "jsonl ndjson",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "text": "txt",
    "webdataset": "tar tgz",
    "tokens": "bin npy",
    "zip": "zip",
    "imagefolder": """apng avif blp bmp bufr bw cur dcx dds dib emf eps fit fits flc fli ftc ftu gbr gif grib
        icb icns ico iim im j2c j2k jfif jp2 jpc jpe jpeg jpf jpg jpx mpeg mpg msp pbm pcd pcx pgm png pnm ppm
        ps psd pxr ras rgb rgba sgi tga tif tiff vda vst webp wmf xbm xpm""",
}
_FORMATS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_SPLIT_WORD = re.compile(f"(?<![a-z])(?:{'|'.join(SPLIT_WORDS)})(?![a-z])")


def format_of(path: str) -> str | None:
    """A value of the option `format`, or "zip" for an archive that stands for a folder."""
    stem, _, suffix = path.lower().rpartition(".")
    packed = format_of(stem) if suffix in _COMPRESSIONS else None
    if packed not in (None, "imagefolder", "tokens"):
        return packed
    return _FORMATS.get(suffix) if stem else None


def shared_depth(folders: Collection[str]) -> int:
    """How many names all these paths start with."""
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def splits_named(name: str) -> set[str]:
    """The splits that a word in this name stands for: `Val_2017` names `validation`."""
    return {SPLIT_WORDS[word] for word in _SPLIT_WORD.findall(name.lower())}
