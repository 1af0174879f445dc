"""JSON Lines, and JSON documents that hold a list of records."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from trainhooks import ConfigError, get_logger

from .._io import decoding
from .._io.files import File
from .._json_type import JSON_VALUES
from .._options import JSON, Options
from .json_values import Block, parse
from .names import format_of
from .schemas import check_columns, conform, widest
from .sequential import SAMPLE_BYTES, Scan, check_no_new_column

log = get_logger(__name__)

MAX_DOCUMENT_CHARS = 256 << 20
RECORDS_PER_BLOCK = 4096


class Json:
    option_names: Sequence[str] = JSON

    def __init__(self, options: Options) -> None:
        self._options = options

    def scan(self, file: File, limit: int) -> Scan:
        encoding = self._options.encoding or decoding.detect_encoding(file, limit)
        schemas, rows, nbytes = [], 0, 0
        for _, table, size in self._parsed(file, encoding, self._options.types or {}, lambda _: True):
            schemas.append(table.schema)
            rows, nbytes = rows + table.num_rows, nbytes + size
            if nbytes > limit:
                return Scan(schemas, encoding)
        return Scan(schemas, encoding, rows, nbytes)

    def schema(self, scans: Sequence[tuple[str, Scan]], complete: bool) -> pa.Schema:
        options = self._options
        found = [(name, schema) for name, scan in scans for schema in scan.found]
        seen: dict[str, set[pa.DataType]] = {}
        for _, schema in found:
            for field in schema:
                seen.setdefault(field.name, set()).add(field.type)
        if complete:
            check_columns(options.types, list(seen))
        types = {name: JSON_VALUES for name, kinds in seen.items() if _need_json(kinds)} | dict(
            options.types or {}
        )
        found = [
            (name, pa.schema({one.name: types.get(one.name, one.type) for one in schema}))
            for name, schema in found
        ]
        return widest([*found, ("types=", pa.schema(options.types or {}))], options.columns)

    def tables(self, file: File, layout: str | None, schema: pa.Schema) -> Iterator[pa.Table]:
        encoding = layout or self._options.encoding or decoding.detect_encoding(file, SAMPLE_BYTES)
        types = {one.name: one.type for one in schema if one.type == JSON_VALUES} | dict(
            self._options.types or {}
        )
        filled: set[str] = set()

        def fill(name: str) -> bool:
            if name not in filled:
                filled.add(name)
                log.warning(
                    "objects past the scanned data lack keys, which are read as null; declare the column "
                    "as 'json' in types= to get them as written",
                    file=file.name,
                    column=name,
                )
            return False

        for block, table, _ in self._parsed(file, encoding, types, fill):
            check_no_new_column(table.schema.names, schema, self._options, file.name)
            for field in table.schema:
                if field.name in types or field.name not in schema.names:
                    continue
                known = schema.field(field.name).type
                # A cast alone would drop a struct's new keys, and turn numbers into text.
                wider = _widened(known, field.type)
                if wider is None or (wider != known and not pa.types.is_floating(wider)):
                    raise ValueError(
                        f"Column {field.name!r} is {field.type} in or after {block.place(0)}, and was "
                        f"{known} in the scanned data. Declare it with types=; 'json' holds any value."
                    )
                if _need_json({known, field.type}):
                    fill(field.name)
            yield conform(table, schema, file.name)

    def _parsed(
        self, file: File, encoding: str, types: Mapping[str, pa.DataType], uneven: Callable[[str], bool]
    ) -> Iterator[tuple[Block, pa.Table, int]]:
        with decoding.opened(file, encoding) as text:
            for block in self._blocks(text, file.name):
                if block.text.strip():
                    yield block, *parse(block, self._options.columns, types, uneven)

    def _blocks(self, text: Any, name: str) -> Iterator[Block]:
        """JSON Lines, whichever way the file is written."""
        line, start = 1, text.readline(decoding.MAX_RECORD_CHARS + 1)
        while start.isspace():
            line, start = line + 1, text.readline(decoding.MAX_RECORD_CHARS + 1)
        said_lines = (self._options.format or format_of(name)) == "jsonl"
        overlong = len(start.rstrip("\n")) > decoding.MAX_RECORD_CHARS
        second = "" if overlong else text.readline(decoding.MAX_RECORD_CHARS)
        is_record = start.lstrip().startswith("{") and (start.rstrip().endswith("}") or overlong)
        if is_record and (said_lines or second.strip()) and not self._options.json_field:
            blocks = decoding.line_blocks(text, name, line, start + second)
            return (Block(lines, name, first) for first, lines in blocks)
        document = start + second + text.read(MAX_DOCUMENT_CHARS)
        if len(document) > MAX_DOCUMENT_CHARS:
            if said_lines and start.lstrip().startswith("{") and len(start.strip()) > 1:
                list(Block(start, name, line).values())  # a broken first line is the likelier cause
            raise ValueError(
                f"{name} is one JSON document of over 256 million characters. Save it as JSON Lines."
            )
        records = self._records(Block(document, name, line), lines=said_lines and start.lstrip()[:2] == '{"')
        return (
            Block("\n".join(map(json.dumps, records[at : at + RECORDS_PER_BLOCK])), name, at + 1, "record")
            for at in range(0, len(records), RECORDS_PER_BLOCK)
        )

    def _records(self, document: Block, *, lines: bool) -> list[Any]:
        document.checked_bytes()
        name, values = document.file, [value for _, value in document.values(lines=lines)]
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
        if all(isinstance(one, str) for one in records):
            return [{"text": one} for one in records]
        if not _are_records(records):
            raise ValueError(
                f'The rows of {name} must be JSON objects, such as {{"text": "..."}}, or strings.'
            )
        return records


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) for one in value)


def _need_json(kinds: set[pa.DataType], *, nested: bool = False) -> bool:
    """Whether the types that one column has in several blocks hold its values only as JSON."""
    kinds = kinds - {pa.null()}
    if len(kinds) < 2:
        return JSON_VALUES in kinds
    if all(map(pa.types.is_list, kinds)):
        return _need_json({kind.value_type for kind in kinds}, nested=True)
    if all(map(pa.types.is_struct, kinds)):
        keys, *others = {frozenset(kind.names) for kind in kinds}
        return bool(others) or any(_need_json({one[key].type for one in kinds}, nested=True) for key in keys)
    if kinds == {pa.int64(), pa.float64()}:
        return False
    return nested or JSON_VALUES in kinds or any(map(pa.types.is_nested, kinds))


def _widened(known: pa.DataType, kind: pa.DataType) -> pa.DataType | None:
    try:
        return widest([("", pa.schema({"": one})) for one in (known, kind)]).field(0).type
    except ValueError:
        return None
