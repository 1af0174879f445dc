"""Hands files to the reader of their format."""

from collections.abc import Callable, Sequence

from trainhooks import ConfigError
from trainhooks.streams import Source

from .._io.files import File
from .._options import LOCATION, Options
from .arrow import Arrow
from .csv import Csv
from .images import open_images
from .json import Json
from .names import format_of
from .parquet import open_parquet
from .sequential import Format, open_sequential
from .text import Text
from .webdataset import WebDataset

_SEQUENTIAL: dict[str, Callable[[Options], Format]] = {
    "arrow": Arrow,
    "csv": Csv,
    "json": Json,
    "text": Text,
    "webdataset": WebDataset,
}


def open_files(files: Sequence[File], options: Options, beside: Sequence[File] = ()) -> Source:
    """`beside` is all that the files' folder holds, in any split."""
    examples = {options.format or format_of(file.name): file.name for file in files}
    if None in examples:
        raise ConfigError(f"The format of {examples[None]} does not show in its name. Pass format=.")
    # CSV and TSV, like JSON and JSON Lines, are told apart by their content.
    kinds = {{"tsv": "csv", "jsonl": "json"}.get(str(kind), kind) for kind in examples}
    if len(kinds) > 1:
        raise ConfigError(
            f"The files are in several formats: {', '.join(examples.values())}. Choose some with a glob."
        )
    kind = str(kinds.pop())
    if kind == "parquet":
        options.allow([*LOCATION, "types"], "Parquet")
        return open_parquet(files, options)
    if kind == "imagefolder":
        options.allow(LOCATION, "images")
        return open_images(files, beside or files, options, open_files)
    reader = _SEQUENTIAL[kind](options)
    options.allow([*LOCATION, *reader.option_names], f"{kind.upper()} files")
    return open_sequential(files, reader, options)
