"""Arrow IPC files, in the stream format that `datasets` writes and in the file format (Feather)."""

from collections.abc import Iterator

import pyarrow as pa

from .._io.decoding import decompressed
from .._io.files import File
from .media import stored_features, with_media_bytes
from .schemas import size_of
from .sequential import Format, Scan

_FILE_MAGIC = b"ARROW1"


class Arrow(Format):
    def parse(self, file: File) -> Iterator[pa.Table]:
        with decompressed(file) as stream:
            if stream.peek(6).startswith(_FILE_MAGIC):
                # The file format is read from its end, which compression hides.
                is_plain = file.fetch(0, 6) == _FILE_MAGIC
                reader = pa.ipc.open_file(stream if is_plain else pa.BufferReader(stream.read()))
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = pa.ipc.open_stream(stream)
                batches = reader
            yield pa.Table.from_batches([], reader.schema)  # a file without rows has columns too
            yield from (pa.Table.from_batches([batch]) for batch in batches)

    def scan(self, file: File, limit: int) -> Scan:
        """It goes one batch past the limit, since many files have just one, whose rows are then known."""
        rows = 0
        nbytes = 0
        for table in self.parse(file):
            if nbytes > limit:
                return Scan([table.schema])
            rows += table.num_rows
            nbytes += size_of(table)
        return Scan([table.schema], rows, nbytes)

    def tables(self, file: File, scan: Scan, schema: pa.Schema) -> Iterator[pa.Table]:
        for table in self.parse(file):
            yield with_media_bytes(self.fitted(table, schema, file), stored_features(table.schema))
