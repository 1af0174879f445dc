"""Files that can only be read from start to end: CSV, JSON, text, tar and Arrow. Each file is one piece.

They are scanned first, so that one schema holds for all of them at any parallelism.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from trainhooks import get_logger
from trainhooks.streams import Piece, Source

from .._io.files import File, digest, look_at, reader_threads
from .._options import Options

log = get_logger(__name__)

# Local data up to the first size is scanned whole; larger or remote data gets a look at each file.
SCAN_BYTES = {False: 256 << 20, True: 32 << 20}
SAMPLE_BYTES = 1 << 20
SAMPLED_FILES = 64


@dataclass
class Scan:
    """What a look at a file found."""

    found: Any  # the format's own notes on the columns
    layout: Any = None  # how the file is written, to be passed back when it is read
    rows: int | None = None  # if the scan reached the end
    nbytes: int | None = None


def scan_tables(tables: Iterable[pa.Table], limit: int, layout: Any = None) -> Scan:
    """A scan that finds the tables' schemas."""
    schemas, rows, nbytes = [], 0, 0
    for table in tables:
        schemas.append(table.schema)
        rows, nbytes = rows + table.num_rows, nbytes + table.nbytes
        if nbytes > limit:
            return Scan(schemas, layout)
    return Scan(schemas, layout, rows, nbytes)


class Format(Protocol):
    option_names: Sequence[str]

    def scan(self, file: File, limit: int) -> Scan: ...

    def schema(self, scans: Sequence[tuple[str, Scan]], complete: bool) -> pa.Schema:
        """The schema of the chosen columns, given each scanned file's name and scan."""

    def tables(self, file: File, layout: Any, schema: pa.Schema) -> Iterator[pa.Table]: ...


class _WholeFile(Piece):
    def __init__(self, file: File, reader: Format, schema: pa.Schema, scan: Scan | None, sized: bool) -> None:
        self._file, self._reader, self._schema = file, reader, schema
        self.name, self._layout = file.name, scan and scan.layout
        self._weight = file.size if sized else 1
        if scan is not None:
            self.rows, self.nbytes = scan.rows, scan.nbytes

    @property
    def weight(self) -> int:
        return self._weight

    def tables(self) -> Iterator[pa.Table]:
        return self._reader.tables(self._file, self._layout, self._schema)


def open_sequential(files: Sequence[File], reader: Format, options: Options) -> Source:
    remote = any(file.remote for file in files)
    threads = reader_threads(remote)
    sized = not remote or len(files) <= 4 * SAMPLED_FILES
    whole = sized and sum(look_at(files, lambda file: file.size, threads)) <= SCAN_BYTES[remote]
    scanned = files if whole else files[:: -(-len(files) // SAMPLED_FILES)]
    limit = 4 * SCAN_BYTES[remote] if whole else SAMPLE_BYTES  # the sizes may be compressed ones

    def scan(file: File) -> tuple[Scan, str]:
        file = file.scanned()
        return reader.scan(file, limit), file.fingerprint(file.head() + file.tail())

    results = dict(zip(scanned, look_at(scanned, scan, threads), strict=True))
    scans = {file: result[0] for file, result in results.items()}
    for file in files:
        if file in scans and scans[file].rows == 0:
            log.warning("the file has no rows", file=file.name)
    complete = all(file in scans and scans[file].rows is not None for file in files)
    schema = reader.schema([(file.name, one) for file, one in scans.items()], complete)
    if not schema.names and any(one.rows for one in scans.values()):
        raise ValueError(f"The rows of {files[0].name} have no columns.")
    pieces = [_WholeFile(file, reader, schema, scans.get(file), sized) for file in files]
    told = [getattr(options, name) for name in reader.option_names]
    identity = digest(len(files), [result[1] for result in results.values()], str(told))
    return Source(pieces, identity, schema, threads)


def check_no_new_column(names: Sequence[str], schema: pa.Schema, options: Options, origin: str) -> None:
    """A column that the scan did not see would be lost without a word."""
    for name in names if options.columns is None else ():
        if schema.get_field_index(name) < 0:
            raise ValueError(
                f"{origin} has a column {name!r} that the scanned part of the data lacks. Choose the "
                "columns with columns=, and for text files declare the new one with types=."
            )
