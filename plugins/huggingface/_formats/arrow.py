"""Arrow IPC files, in the stream format that `datasets` writes and in the file format (Feather)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from .._io.files import File
from .._options import Options
from .media import Media
from .schemas import conform, size_of, widest
from .sequential import Scan, check_no_new_column

_FILE_MAGIC = b"ARROW1"


class Arrow:
    option_names: Sequence[str] = ()

    def __init__(self, options: Options) -> None:
        self._options = options

    def scan(self, file: File, limit: int) -> Scan:
        rows = nbytes = 0
        with _opened(file) as (schema, batches):
            for batch in batches:
                if nbytes > limit:
                    return Scan(schema)
                rows, nbytes = rows + batch.num_rows, nbytes + size_of(batch)
        return Scan(schema, rows=rows, nbytes=nbytes)

    def schema(self, scans: Sequence[tuple[str, Scan]], complete: bool) -> pa.Schema:
        return widest([(name, scan.found) for name, scan in scans], self._options.columns)

    def tables(self, file: File, layout: Any, schema: pa.Schema) -> Iterator[pa.Table]:
        with _opened(file) as (stored, batches):
            check_no_new_column(stored.names, schema, self._options, file.name)
            media = Media.in_schema(stored)
            for batch in batches:
                table = conform(pa.Table.from_batches([batch]), schema, file.name)
                yield media.embed(table) if media else table


@contextmanager
def _opened(file: File) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    with file.decompressed() as stream:
        if stream.peek(6)[:6] != _FILE_MAGIC:
            reader = pa.ipc.open_stream(stream)
            yield reader.schema, iter(reader)
            return
        # The file format is read from its end, which compression hides.
        plain = file.fetch(0, 6) == _FILE_MAGIC
        reader = pa.ipc.open_file(stream if plain else pa.BufferReader(stream.read()))
        yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
