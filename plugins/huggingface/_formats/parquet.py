"""Parquet files, split by row group."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainhooks.streams import Piece, Source

from .._io.files import TABLE_BYTES, File, digest, look_at, reader_threads
from .._options import Options
from .media import stored_features, with_media_bytes
from .schemas import check_columns, conform, widest, with_declared

FOOTER_THREADS = 16
KEPT_FOOTER_BYTES = 32 << 20  # for all files together; past it, a footer is read again when needed
JOINED_BYTES = 2 * TABLE_BYTES
PREFETCHED_BYTES = 8 * TABLE_BYTES


@dataclass(eq=False)
class Shard:
    """What one file's footer says about the chosen columns."""

    file: File
    schema: pa.Schema
    columns: list[str]
    groups: list[tuple[int, int]]  # the rows and the bytes of each row group
    footer: pq.FileMetaData | None
    footer_bytes: int
    fingerprint: str
    int96: list[str]  # the columns of such timestamps, if they are to be read in nanoseconds
    convert: Callable[[pa.Table], pa.Table] | None = None  # from the stored rows to those of the stream


def read_footers(
    files: Sequence[File], columns: Sequence[str] | None, types: Mapping[str, pa.DataType]
) -> list[Shard]:
    read = partial(_read_footer, columns=columns, types=types, keep=KEPT_FOOTER_BYTES // max(len(files), 1))
    return look_at(files, read, FOOTER_THREADS if any(file.remote for file in files) else 1)


def _read_footer(file: File, columns: Sequence[str] | None, types: Mapping[str, Any], keep: int) -> Shard:
    tail = file.tail()
    file.refuse_pointer(tail)
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(b"PAR1") or length > file.size:
        raise ValueError(
            f"{file.name} is not a whole Parquet file. It is cut short, compressed or another format."
        )
    file.note_tail(tail)
    fingerprint = digest(file.size, tail)
    parquet = _parsed_footer(file, fingerprint, length, tail, noted=length > min(keep, len(tail)))
    footer = parquet.metadata
    schema = parquet.schema_arrow
    chosen = [name for name in schema.names if columns is None or name in columns]
    prefixes = tuple(f"{name}." for name in chosen)
    leaves = [
        at for at in range(footer.num_columns) if f"{footer.schema.column(at).path}.".startswith(prefixes)
    ]
    stored = [footer.row_group(at) for at in range(footer.num_row_groups)]
    largest = max(stored, key=lambda group: group.total_byte_size, default=None)
    # Looking at every column of every row group would take seconds for a wide file.
    scale = _decoded_bytes(largest, leaves) / max(largest.total_byte_size, 1) if largest else 0
    groups = [(group.num_rows, round(group.total_byte_size * scale)) for group in stored]
    paths = [f"{one.path}." for one in map(footer.schema.column, leaves) if one.physical_type == "INT96"]
    timed = [name for name in chosen if any(path.startswith(f"{name}.") for path in paths)]
    int96 = (
        timed
        if any("timestamp[ns" in str(types.get(name, schema.field(name).type)) for name in timed)
        else []
    )
    return Shard(file, schema, chosen, groups, footer if length <= keep else None, length, fingerprint, int96)


def _parsed_footer(file: File, fingerprint: str, length: int, tail: bytes, *, noted: bool) -> pq.ParquetFile:
    """A footer that is `noted` comes from the server once, and from the disk after that."""

    def fetch() -> bytes:
        return file.fetch(file.size - length, file.size - len(tail)) + tail[-length:]

    content = file.notes.once(digest(file.name, fingerprint), fetch) if noted and file.notes else fetch()
    return pq.ParquetFile(pa.BufferReader(content))


def _decoded_bytes(group: pq.RowGroupMetaData, leaves: Sequence[int]) -> int:
    """About what these columns take in memory. The stored size is far less where values repeat."""
    widths = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8, "INT96": 8}
    chunks = map(group.column, leaves)
    return sum(
        max(one.total_uncompressed_size, one.num_values * widths.get(one.physical_type, 4)) for one in chunks
    )


class RowGroups(Piece):
    """Consecutive row groups of one file."""

    rows: int
    nbytes: int

    def __init__(self, shard: Shard, groups: range) -> None:
        self._shard = shard
        self._groups = groups
        self.name = shard.file.name
        self.rows = sum(shard.groups[at][0] for at in groups)
        self.nbytes = sum(shard.groups[at][1] for at in groups)

    def joined(self, following: Piece) -> Piece | None:
        """Small row groups would each cost a round trip."""
        if not isinstance(following, RowGroups) or following._shard is not self._shard:
            return None
        is_small = self.nbytes + following.nbytes <= JOINED_BYTES and len(self._groups) < 64
        if is_small and following._groups.start == self._groups.stop:
            return RowGroups(self._shard, range(self._groups.start, following._groups.stop))
        return None

    def tables(self) -> Iterator[pa.Table]:
        shard = self._shard
        # A large row group is read a few pages at a time, a small remote one in one request.
        at_once = shard.file.remote and self.nbytes <= PREFETCHED_BYTES
        buffer = 0 if at_once else TABLE_BYTES if shard.file.remote else 1 << 20
        # A reader that stands in a large row group holds its pages, and so gets smaller tables.
        size = TABLE_BYTES // 4 if self.nbytes > TABLE_BYTES * len(self._groups) else TABLE_BYTES
        rows = min(max(self.rows * size // max(self.nbytes, 1), 1), 65_536)
        footer = (
            shard.footer
            or _parsed_footer(shard.file, shard.fingerprint, shard.footer_bytes, b"", noted=True).metadata
        )

        def read(columns: list[str], unit: str) -> Iterator[pa.Table]:
            with shard.file.open() as file:
                parquet = pq.ParquetFile(
                    file,
                    metadata=footer,
                    pre_buffer=at_once,
                    buffer_size=buffer,
                    coerce_int96_timestamp_unit=unit,
                )
                for batch in parquet.iter_batches(rows, list(self._groups), columns, use_threads=False):
                    yield pa.Table.from_batches([batch])

        # In nanoseconds, Arrow wraps INT96 timestamps around without a word. Microseconds hold them all.
        for coarse in read(shard.int96, "us") if shard.int96 else ():
            for name in shard.int96:
                _check_in_range(coarse[name], shard.schema.field(name), self.name)
        for table in read(shard.columns, "ns" if shard.int96 else "us"):
            yield shard.convert(table) if shard.convert else table


def _check_in_range(column: pa.ChunkedArray, field: pa.Field, origin: str) -> None:
    try:
        column.cast(field.type)
    except pa.ArrowInvalid:
        raise ValueError(
            f"Column {field.name!r} of {origin} has an INT96 timestamp outside the years 1677 to 2262, which "
            f"nanoseconds cannot hold. Read the files with types={{{field.name!r}: 'timestamp[us]'}}."
        ) from None


def row_groups(
    shard: Shard, convert: Callable[..., pa.Table], chosen: Sequence[int] | None = None
) -> list[RowGroups]:
    """A piece for each that has rows. `convert` gets each table, and the file's name as `origin`."""
    shard = replace(shard, convert=partial(convert, origin=shard.file.name))
    numbers = range(len(shard.groups)) if chosen is None else chosen
    return [RowGroups(shard, range(at, at + 1)) for at in numbers if shard.groups[at][0]]


def open_parquet(files: Sequence[File], options: Options) -> Source:
    shards = read_footers(files, options.columns, options.types or {})
    check_columns(options.types, list(dict.fromkeys(name for one in shards for name in one.schema.names)))
    declared = [(shard.file.name, with_declared(shard.schema, options.types)) for shard in shards]
    schema = widest(declared, options.columns)
    convert = partial(_converted, schema, stored_features(shards[0].schema))
    pieces = [piece for shard in shards for piece in row_groups(shard, convert)]
    return Source(pieces, digest([shard.fingerprint for shard in shards]), schema, reader_threads(files))


def _converted(schema: pa.Schema, features: Any, table: pa.Table, origin: str) -> pa.Table:
    return with_media_bytes(conform(table, schema, origin), features)
