"""Hands files to the reader of their format."""

from collections.abc import Sequence

from trainhooks import ConfigError
from trainhooks.streams import Source

from .._io.files import File
from .._options import LOCATION, Options
from .arrow import Arrow
from .csv import Csv
from .images import METADATA_FILES, open_images
from .json import Json
from .parquet import open_parquet
from .sequential import Format, Text, open_sequential
from .tokens import open_tokens
from .webdataset import WebDataset

# CSV and TSV, like JSON and JSON Lines, have one reader, which tells them apart by their content.
_SAME_AS = {"tsv": "csv", "jsonl": "json"}
_SEQUENTIAL: dict[str, type[Format]] = {
    "arrow": Arrow,
    "csv": Csv,
    "json": Json,
    "text": Text,
    "webdataset": WebDataset,
}


def open_files(files: Sequence[File], options: Options, beside: Sequence[File] = ()) -> Source:
    """`beside` is all that the files' folder holds, in any split."""
    examples = {options.format or file.format or "": file.name for file in files}
    if "" in examples:
        raise ConfigError(f"The format of {examples['']} does not show in its name. Pass format=.")
    kind, *others = {_SAME_AS.get(kind, kind) for kind in examples}
    if others:
        raise ConfigError(
            f"The files are in several formats: {', '.join(examples.values())}. Choose some with a glob."
        )
    if kind == "parquet":
        options.allow([*LOCATION, "types"], "Parquet")
        return open_parquet(files, options)
    if kind == "tokens":
        options.allow([*LOCATION, "dtype"], "token files")
        return open_tokens(files, options)
    if kind == "imagefolder":
        options.allow([*LOCATION, "encoding"], "images")
        described = [file for file in beside if file.name.endswith(METADATA_FILES)]
        metadata = open_files(described, Options(encoding=options.encoding)) if described else None
        return open_images(files, beside, metadata, options)
    reader = _SEQUENTIAL[kind](options)
    options.allow([*LOCATION, *reader.option_names], f"{kind.upper()} files")
    return open_sequential(files, reader)
