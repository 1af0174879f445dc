"""Plain text, with a row for each line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa

from .._io import decoding
from .._io.files import File
from .._options import Options
from .schemas import widest
from .sequential import SAMPLE_BYTES, Scan, scan_tables

_SCHEMA = pa.schema({"text": pa.string()})


class Text:
    option_names: Sequence[str] = ("encoding",)

    def __init__(self, options: Options) -> None:
        self._options = options

    def scan(self, file: File, limit: int) -> Scan:
        encoding = self._options.encoding or decoding.detect_encoding(file, limit)
        return scan_tables(self.tables(file, encoding, _SCHEMA), limit, encoding)

    def schema(self, scans: Sequence[tuple[str, Scan]], complete: bool) -> pa.Schema:
        return widest([("the files", _SCHEMA)], self._options.columns)

    def tables(self, file: File, layout: str | None, schema: pa.Schema) -> Iterator[pa.Table]:
        encoding = layout or self._options.encoding or decoding.detect_encoding(file, SAMPLE_BYTES)
        with decoding.opened(file, encoding, newline=None) as text:
            for _, block in decoding.line_blocks(text, file.name):
                if block:
                    yield pa.table([block.removesuffix("\n").split("\n")], schema)
