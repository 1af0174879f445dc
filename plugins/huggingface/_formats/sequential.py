"""Files that can only be read from start to end: CSV, JSON, text, tar and Arrow. Each file is one piece.

They are scanned first, so that one schema holds for all of them at any parallelism.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import pyarrow as pa

from trainhooks import get_logger
from trainhooks.streams import Source

from .._io import decoding
from .._io.files import EDGE_BYTES, File, digest, look_at, reader_threads
from .._options import Options
from .pieces import FunctionPiece
from .schemas import conform, widest

log = get_logger(__name__)

# Local data up to the first size is scanned whole; larger or remote data gets a look at each file.
SCAN_BYTES = {False: 256 << 20, True: 32 << 20}
SAMPLE_BYTES = 1 << 20
SAMPLED_FILES = 64


@dataclass
class Scan:
    """What a look at a file found."""

    columns: Any = None  # the schemas of its tables, unless the format has notes of its own
    rows: int | None = None  # if the scan reached the end
    nbytes: int | None = None
    layout: Any = None  # how the file is written, where that had to be found out

    def within(self, limit: int, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """The tables until they pass `limit` bytes. If they end before that, their size is noted."""
        rows = 0
        nbytes = 0
        for table in tables:
            yield table
            rows += table.num_rows
            nbytes += table.nbytes
            if nbytes > limit:
                return
        self.rows = rows
        self.nbytes = nbytes


@dataclass(frozen=True)
class Format:
    """A reader. All that a simple one must add is `parse`."""

    options: Options
    option_names: ClassVar[Sequence[str]] = ()

    def parse(self, file: File) -> Iterable[pa.Table]:
        """The file's rows, each table with the types of its own values."""
        raise NotImplementedError

    def scan(self, file: File, limit: int) -> Scan:
        scan = Scan()
        scan.columns = [table.schema for table in scan.within(limit, self.parse(file))]
        return scan

    def schema(self, scans: Mapping[str, Scan], complete: bool) -> pa.Schema:
        """The schema of the chosen columns, given the scans by file name."""
        found = [(name, schema) for name, scan in scans.items() for schema in scan.columns]
        return widest(found, self.options.columns)

    def tables(self, file: File, scan: Scan, schema: pa.Schema) -> Iterator[pa.Table]:
        return (self.fitted(table, schema, file) for table in self.parse(file))

    def fitted(self, table: pa.Table, schema: pa.Schema, file: File) -> pa.Table:
        """The table in the stream's schema. A column that the scan did not see must not get lost."""
        for name in table.schema.names:
            if self.options.columns is None and schema.get_field_index(name) < 0:
                raise ValueError(
                    f"{file.name} has a column {name!r} that the scanned part of the data lacks. Choose the "
                    "columns with columns=, and for text files declare the new one with types=."
                )
        return conform(table, schema, file.name)


class Text(Format):
    """Plain text, with a row for each line."""

    option_names = ("encoding",)

    def parse(self, file: File) -> Iterator[pa.Table]:
        yield pa.schema({"text": pa.string()}).empty_table()  # an empty file has the column too
        with decoding.as_text(file, self.options.encoding, newline=None) as text:
            for _, block in decoding.blocks(text, file.name):
                yield pa.table({"text": block.removesuffix("\n").split("\n")})


def open_sequential(files: Sequence[File], reader: Format) -> Source:
    remote = any(file.remote for file in files)
    threads = reader_threads(files)
    sized = not remote or len(files) <= 4 * SAMPLED_FILES
    whole = sized and sum(look_at(files, lambda file: file.size, threads)) <= SCAN_BYTES[remote]
    sample = files if whole else files[:: -(-len(files) // SAMPLED_FILES)]
    limit = 4 * SCAN_BYTES[remote] if whole else SAMPLE_BYTES  # the sizes may be compressed ones
    fingerprints = look_at(sample, _fingerprint, threads)
    found = look_at(sample, lambda file: reader.scan(file.for_scanning(), limit), threads)
    scans = dict(zip(sample, found, strict=True))

    complete = len(scans) == len(files) and all(scan.rows is not None for scan in found)
    schema = reader.schema({file.name: scan for file, scan in scans.items()}, complete)
    if not schema.names and any(scan.rows for scan in found):
        raise ValueError(f"The rows of {files[0].name} have no columns.")
    pieces = []
    for file in files:
        scan = scans.get(file, Scan())
        if scan.rows == 0:
            log.warning("the file has no rows", file=file.name)
        read = partial(reader.tables, file, replace(scan, columns=None), schema)
        pieces.append(FunctionPiece(read, file.name, scan.rows, scan.nbytes, file.size if sized else 1))

    def identity(options: Options) -> str:
        return digest(len(files), fingerprints, str([getattr(options, name) for name in reader.option_names]))

    # Release 0.1.0 read cp1252 without being told to.
    unnamed = (
        replace(reader.options, encoding=None) if reader.options.encoding == "cp1252" else reader.options
    )
    return Source(pieces, identity(reader.options), schema, threads, former_identity=identity(unnamed))


def _fingerprint(file: File) -> str:
    file = file.for_scanning()
    tail = file.tail()
    return digest(file.size, file.fetch(0, EDGE_BYTES) + tail)
