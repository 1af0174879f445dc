"""JSON Lines, and JSON documents that hold a list of records."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from trainhooks import ConfigError

from .._io import decoding
from .._io.files import File
from .._options import JSON, Options
from .names import format_of
from .schemas import conform, widest
from .sequential import SAMPLE_BYTES, Scan, check_no_new_column, with_declared

MAX_DEPTH = 64
MAX_DOCUMENT_CHARS = 256 << 20
RECORDS_PER_BLOCK = 4096

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_BRACKETS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), bytes(set(range(256)) - set(b"[{]}"))


class Json:
    option_names: Sequence[str] = JSON

    def __init__(self, options: Options) -> None:
        self._options = options

    def scan(self, file: File, limit: int) -> Scan:
        encoding = self._options.encoding or decoding.detect_encoding(file, limit)
        schemas, rows, nbytes = [], 0, 0
        for table in self._parsed(file, encoding):
            schemas.append((file.name, table.schema))
            rows, nbytes = rows + table.num_rows, nbytes + table.nbytes
            if nbytes > limit:
                return Scan(schemas, encoding)
        return Scan(schemas, encoding, rows, nbytes)

    def schema(self, scans: Sequence[tuple[str, Scan]], complete: bool) -> pa.Schema:
        options = self._options
        found = [(name, schema) for _, scan in scans for name, schema in scan.found]
        if complete:
            widest(found, list(options.types or ()))  # refuses a type for a column that is not there
        found.append(("types=", pa.schema([])))
        return widest([(name, with_declared(schema, options)) for name, schema in found], options.columns)

    def tables(self, file: File, layout: str | None, schema: pa.Schema) -> Iterator[pa.Table]:
        encoding = layout or self._options.encoding or decoding.detect_encoding(file, SAMPLE_BYTES)
        for table in self._parsed(file, encoding):
            check_no_new_column(table.schema.names, schema, self._options, file.name)
            # A cast alone would drop a struct's new keys, and turn numbers into text.
            inferred = [name for name in schema.names if name not in (self._options.types or ())]
            for field in widest([("the scanned data", schema), (file.name, table.schema)], inferred):
                known = schema.field(field.name).type
                if inferred and field.type != known and not pa.types.is_floating(field.type):
                    raise ValueError(
                        f"Column {field.name!r} of {file.name} is {field.type}, and was {known} in the "
                        "scanned part of the data. Declare its type with types=."
                    )
            yield conform(table, schema, file.name)

    def _parsed(self, file: File, encoding: str) -> Iterator[pa.Table]:
        with decoding.opened(file, encoding) as text:
            for block in self._lines(text, file.name):
                if block.strip():
                    yield self._parse(block.encode(), file.name)

    def _lines(self, text: Any, name: str) -> Iterator[str]:
        """Blocks of JSON Lines, whichever way the file is written."""
        start = text.readline(decoding.MAX_RECORD_CHARS)
        while start.isspace():
            start = text.readline(decoding.MAX_RECORD_CHARS)
        second = text.readline(decoding.MAX_RECORD_CHARS)
        is_record = start.lstrip().startswith("{") and start.rstrip().endswith("}")
        said_lines = (self._options.format or format_of(name)) == "jsonl"
        if is_record and (said_lines or second.strip()) and not self._options.json_field:
            rest = decoding.blocks(text, name, lambda held: held.rfind("\n") + 1)
            return chain([start + second + next(rest, "")], rest)
        document = start + second + text.read(MAX_DOCUMENT_CHARS)
        if len(document) > MAX_DOCUMENT_CHARS:
            raise ValueError(
                f"{name} is one JSON document of over 256 million characters. Save it as JSON Lines."
            )
        records = self._records(document, name)
        return (
            "\n".join(map(json.dumps, records[at : at + RECORDS_PER_BLOCK]))
            for at in range(0, len(records), RECORDS_PER_BLOCK)
        )

    def _records(self, document: str, name: str) -> list[Any]:
        _check_depth(document.encode(), name)
        values, at, decoder, gap = [], 0, json.JSONDecoder(), re.compile(r"[\s\x1a]*")
        try:
            while (at := gap.match(document, at).end()) < len(document):  # type: ignore[union-attr]
                value, at = decoder.raw_decode(document, at)
                values.append(value)
        except ValueError as error:
            raise ValueError(f"{name} is not valid JSON: {error}") from error
        only = values[0] if len(values) == 1 else None
        field = self._options.json_field
        lists = [key for key, one in only.items() if _are_records(one)] if isinstance(only, dict) else []
        if field is None and lists and list(only or ()) == lists[:1]:
            field = lists[0]
        if field is not None or lists:
            if not isinstance(only, dict) or not isinstance(only.get(field), list):
                raise ConfigError(
                    f"Say which list in {name} holds the rows: pass json_field= with one of {lists}. "
                    "If the file is a single row, pass format='jsonl'."
                )
            only = only[field]
        records = only if isinstance(only, list) else values
        if records and not _are_records(records):
            raise ValueError(f'The rows of {name} must be JSON objects, such as {{"text": "..."}}.')
        return records

    def _parse(self, block: bytes, name: str) -> pa.Table:
        _check_depth(block, name)
        try:
            table = _read(block, None)
            # Arrow takes strings that look like dates for timestamps.
            as_text = pa.schema([field.with_type(_without_dates(field.type)) for field in table.schema])
            table = table if as_text == table.schema else _read(block, as_text)
        except pa.ArrowInvalid as error:
            if b"NaN" in block or b"Infinity" in block:  # not JSON, but Python writes them
                with suppress(ValueError, TypeError, OverflowError):
                    records = [json.loads(line) for line in block.splitlines() if line.strip()]
                    return pa.Table.from_struct_array(pa.array(records))
            raise ValueError(
                f"{name} is not valid JSON Lines with one type for each key: {error} (rows are counted "
                f"within the block that starts {block[:60].decode(errors='replace')!r})."
            ) from error
        _check_exact(table, block, name)
        return table


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) for one in value)


def _read(block: bytes, schema: pa.Schema | None) -> pa.Table:
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
    return pyarrow.json.read_json(pa.BufferReader(block), reading, parsing)


def _without_dates(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(kind):
        return pa.string()
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_dates(field.type)) for field in kind])
    return kind


def _check_depth(content: bytes, name: str) -> None:
    """Parsers recurse, and Arrow's would crash the process."""

    def depth(text: bytes) -> int:
        levels = np.frombuffer(text.translate(*_BRACKETS), np.int8).cumsum(dtype=np.int32)
        return int((levels - np.minimum.accumulate(np.minimum(levels, 0))).max(initial=0))

    # Brackets in strings count in the first, quick look.
    if depth(content) > MAX_DEPTH and depth(_STRING.sub(b"", content)) > MAX_DEPTH:
        raise ValueError(f"{name} nests deeper than {MAX_DEPTH} levels. Flatten it.")


def _check_exact(table: pa.Table, block: bytes, name: str) -> None:
    """Arrow rounds a whole number to a float when it is too long, or shares a column with fractions."""
    for column, values in zip(table.schema.names, table.columns, strict=True):
        if pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53:
            for line in block.splitlines():
                value = json.loads(line).get(column) if line.strip() else None
                if isinstance(value, int) and abs(value) > 2**53:
                    raise ValueError(
                        f"Column {column!r} of {name} holds {value}, which its type, float64, would round. "
                        "Save such numbers as strings."
                    )
