"""JSON Lines, and JSON documents that hold a list of records."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from trainhooks import ConfigError, get_logger
from trainhooks.support import WarnOnce

from .._io import decoding
from .._io.files import File
from .._json_type import JSON_VALUES
from .._options import JSON
from .json_values import Block, parse
from .schemas import check_columns, widest
from .sequential import Format, Scan

log = get_logger(__name__)

MAX_DOCUMENT_CHARS = 256 << 20
RECORDS_PER_BLOCK = 4096


class Json(Format):
    option_names = JSON

    def parse(self, file: File) -> Iterator[pa.Table]:
        return (parse(block, self.options, self.options.types or {}) for block in self._blocks(file))

    def schema(self, scans: Mapping[str, Scan], complete: bool) -> pa.Schema:
        found = [(name, schema) for name, scan in scans.items() for schema in scan.columns]
        seen: dict[str, set[pa.DataType]] = {}
        for field in (field for _, schema in found for field in schema):
            seen.setdefault(field.name, set()).add(field.type)
        if complete:
            check_columns(self.options.types, list(seen))
        types = {name: JSON_VALUES for name, kinds in seen.items() if _need_json(kinds)}
        types.update(self.options.types or {})
        typed = [
            (name, pa.schema({one.name: types.get(one.name, one.type) for one in schema}))
            for name, schema in found
        ]
        return widest([*typed, ("types=", pa.schema(types))], self.options.columns)

    def tables(self, file: File, scan: Scan, schema: pa.Schema) -> Iterator[pa.Table]:
        types = {field.name: field.type for field in schema if field.type == JSON_VALUES}
        types.update(self.options.types or {})
        warn_of_keys = partial(
            WarnOnce(log),
            "objects past the scanned data lack keys, which are read as null; declare the column as 'json' "
            "in types= to get them as written",
            file=file.name,
        )
        for block in self._blocks(file):
            table = parse(block, self.options, types, warn_of_keys)
            for field in table.schema:
                if field.name in types or field.name not in schema.names:
                    continue
                known = schema.field(field.name).type
                if not _fits(field.type, known):
                    raise ValueError(
                        f"Column {field.name!r} is {field.type} in or after {block.place(0)}, and was "
                        f"{known} in the scanned data. Declare it with types=; 'json' holds any value."
                    )
                if _need_json({known, field.type}):
                    warn_of_keys(column=field.name)
            yield self.fitted(table, schema, file)

    def _blocks(self, file: File) -> Iterator[Block]:
        with decoding.as_text(file, self.options.encoding) as text:
            yield from (block for block in self._as_lines(text, file) if block.text.strip())

    def _as_lines(self, text: Any, file: File) -> Iterator[Block]:
        """JSON Lines, whichever way the file is written."""
        lines = enumerate(iter(partial(text.readline, decoding.MAX_RECORD_CHARS + 1), ""), 1)
        line, start = next(((number, line) for number, line in lines if not line.isspace()), (1, ""))
        said_lines = (self.options.format or file.format) == "jsonl"
        overlong = len(start.rstrip("\n")) > decoding.MAX_RECORD_CHARS
        second = "" if overlong else text.readline(decoding.MAX_RECORD_CHARS)
        is_record = start.lstrip().startswith("{") and (start.rstrip().endswith("}") or overlong)
        if is_record and (said_lines or second.strip()) and not self.options.json_field:
            blocks = decoding.blocks(text, file.name, line=line, held=start + second)
            return (Block(lines, file.name, first) for first, lines in blocks)
        document = start + second + text.read(MAX_DOCUMENT_CHARS)
        if len(document) > MAX_DOCUMENT_CHARS:
            if said_lines and start.lstrip().startswith("{") and len(start.strip()) > 1:
                list(Block(start, file.name, line).values())  # a broken first line is the likelier cause
            raise ValueError(
                f"{file.name} is one JSON document of over 256 million characters. Save it as JSON Lines."
            )
        records = self._records(
            Block(document, file.name, line), lines=said_lines and start.lstrip()[:2] == '{"'
        )
        return (
            Block(
                "\n".join(map(json.dumps, records[at : at + RECORDS_PER_BLOCK])), file.name, at + 1, "record"
            )
            for at in range(0, len(records), RECORDS_PER_BLOCK)
        )

    def _records(self, document: Block, *, lines: bool) -> list[Any]:
        document.checked_bytes()
        values = [value for _, value in document.values(lines=lines)]
        only = values[0] if len(values) == 1 else None
        field = self.options.json_field
        lists = [key for key, one in only.items() if _are_records(one)] if isinstance(only, dict) else []
        if field is None and lists and list(only or ()) == lists[:1]:
            field = lists[0]
        if field is not None or lists:
            if not isinstance(only, dict) or not isinstance(only.get(field), list):
                raise ConfigError(
                    f"Say which list in {document.file} holds the rows: pass json_field= with one of "
                    f"{lists}. If the file is a single row, pass format='jsonl'."
                )
            only = only[field]
        records = only if isinstance(only, list) else values
        if all(isinstance(one, str) for one in records):
            return [{"text": one} for one in records]
        if not _are_records(records):
            raise ValueError(
                f'The rows of {document.file} must be JSON objects, such as {{"text": "..."}}, or strings.'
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


def _fits(kind: pa.DataType, known: pa.DataType) -> bool:
    """A cast alone would drop a struct's new keys, and turn numbers into text."""
    try:
        wider = widest([("", pa.schema({"": one})) for one in (known, kind)]).field(0).type
    except ValueError:
        return False
    return bool(wider == known or pa.types.is_floating(wider))
