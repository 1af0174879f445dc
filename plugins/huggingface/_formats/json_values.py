"""From JSON text to Arrow columns that hold the values as they were written."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from .._json_type import JSON_VALUES
from .._options import Options
from .schemas import is_text, with_leaves

MAX_DEPTH = 64

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_BRACKETS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), bytes(set(range(256)) - set(b"[{]}"))
_VALUE_START = re.compile(r"[^\s\x1a]")


class Block(NamedTuple):
    """JSON Lines from a file."""

    text: str
    file: str
    first: int  # the number of its first line
    unit: str = "line"  # or "record", where the lines were made from a document

    def place(self, offset: int) -> str:
        number = self.first + self.text.count("\n", 0, offset)
        return f"{self.unit} {number} of {self.file}"

    def values(self, *, lines: bool = True, distinct_keys: bool = False) -> Iterator[tuple[int, Any]]:
        """Each value with its offset."""
        decoder = json.JSONDecoder(object_pairs_hook=_distinct if distinct_keys else None)
        end = 0
        while found := _VALUE_START.search(self.text, end):
            at = found.start()
            try:
                value, end = decoder.raw_decode(self.text, at)
            except ValueError as error:
                # A line that is cut short shows only on the next.
                place = self.place(at if lines else getattr(error, "pos", at))
                raise ValueError(
                    f"The text in {place} is not valid JSON: {getattr(error, 'msg', error)}."
                ) from None
            yield at, value

    def checked_bytes(self) -> bytes:
        """Parsers recurse, and Arrow's would crash the process."""
        content = self.text.encode()
        # Brackets in strings count in the first, quick look.
        if _depth(content) > MAX_DEPTH and _depth(_STRING.sub(b"", content)) > MAX_DEPTH:
            raise ValueError(f"{self.file} nests deeper than {MAX_DEPTH} levels. Flatten it.")
        return content


def _depth(text: bytes) -> int:
    levels = np.frombuffer(text.translate(*_BRACKETS), np.int8).cumsum(dtype=np.int32)
    return int((levels - np.minimum.accumulate(np.minimum(levels, 0))).max(initial=0))


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return dict(pairs)


def parse(
    block: Block,
    options: Options,
    types: Mapping[str, pa.DataType],
    warn_of_keys: Callable[..., None] | None = None,
) -> pa.Table:
    """Arrow parses the block, and Python the columns that Arrow may get wrong.

    Objects that differ in their keys become JSON values. With `warn_of_keys` they become structs, since
    the column's type is settled.
    """
    repeats = False
    try:
        table = _read(block.checked_bytes())
        arrays = dict(zip(table.schema.names, table.columns, strict=True))
        doubtful = [
            name for name in arrays if options.wants(name) and _may_be_wrong(arrays[name], types.get(name))
        ]
        if not doubtful:
            return table
    except pa.ArrowInvalid as error:  # mixed types, bad syntax, or the NaN that Python writes
        arrays = {}
        doubtful = []
        repeats = "twice" in str(error)
    records = dict(block.values(distinct_keys=repeats))
    for offset, record in records.items():
        if not isinstance(record, dict):
            raise ValueError(f"The rows must be JSON objects, and that in {block.place(offset)} is not.")
    for name in doubtful or dict.fromkeys(chain.from_iterable(records.values())):
        values = {
            offset: record.get(name) if options.wants(name) else None for offset, record in records.items()
        }
        arrays[name] = _column(name, values, types.get(name), block, warn_of_keys)
    return pa.table(arrays)


def _read(content: bytes) -> pa.Table:
    def read(schema: pa.Schema | None) -> pa.Table:
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
        parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
        return pyarrow.json.read_json(pa.BufferReader(content), reading, parsing)

    def without_date(kind: pa.DataType) -> pa.DataType:
        return pa.string() if pa.types.is_timestamp(kind) else kind

    table = read(None)
    # Arrow takes strings that look like dates for timestamps.
    as_text = pa.schema([field.with_type(with_leaves(field.type, without_date)) for field in table.schema])
    table = table if as_text == table.schema else read(as_text)
    table.validate()  # some versions lose the nulls at the start of a list
    return table


def _may_be_wrong(array: pa.ChunkedArray, declared: pa.DataType | None = None) -> bool:
    """Arrow rounds whole numbers among fractions, and gives each object the keys of all the others."""
    kind = array.type
    if declared is not None and (declared == JSON_VALUES or (is_text(declared) and not is_text(kind))):
        return True
    if pa.types.is_list(kind):
        return _may_be_wrong(pc.list_flatten(array))
    if pa.types.is_struct(kind):
        return any(one.null_count > array.null_count or _may_be_wrong(one) for one in array.flatten())
    return bool(pa.types.is_floating(kind) and (pc.max(pc.abs(array)).as_py() or 0) >= 2**53)


def _column(
    name: str,
    found: Mapping[int, Any],
    declared: pa.DataType | None,
    block: Block,
    warn_of_keys: Callable[..., None] | None,
) -> pa.Array:
    values = list(found.values())
    if declared is not None and is_text(declared):
        values = [
            one if isinstance(one, str | None) else json.dumps(one, ensure_ascii=False) for one in values
        ]
    elif declared is not None and declared == JSON_VALUES:
        return _as_json(values)
    elif not _fit_one_type(values, same_keys=False):
        if not any(isinstance(one, dict | list) for one in values):
            raise _misfit(name, found, block)
        return _as_json(values)
    elif declared is None and not _fit_one_type(values, same_keys=True):
        if warn_of_keys is None:
            return _as_json(values)
        warn_of_keys(column=name)
    try:
        return pa.array(values)
    except UnicodeError:
        broken = (
            at
            for at, one in found.items()
            if re.search("[\ud800-\udfff]", json.dumps(one, ensure_ascii=False))
        )
        raise ValueError(
            f"Column {name!r} has half of a Unicode character in {block.place(next(broken))}. Mend it, or "
            f"pass types={{{name!r}: 'json'}}."
        ) from None


def _as_json(values: list[Any]) -> pa.Array:
    return pa.array([None if one is None else json.dumps(one) for one in values], JSON_VALUES)


def _fit_one_type(values: list[Any], *, same_keys: bool) -> bool:
    values = [one for one in values if one is not None]
    kinds = set(map(type, values))
    if kinds == {list}:
        return _fit_one_type(list(chain.from_iterable(values)), same_keys=same_keys)
    if kinds == {dict}:
        by_key: dict[str, list[Any]] = {}
        for one in values:
            for key, value in one.items():
                by_key.setdefault(key, []).append(value)
        return all(
            (len(held) == len(values) or not same_keys) and _fit_one_type(held, same_keys=same_keys)
            for held in by_key.values()
        )
    if int in kinds and kinds <= {int, float}:
        whole = [one for one in values if isinstance(one, int)]
        return max(map(abs, whole)) <= 2**53 or (
            kinds == {int} and -(2**63) <= min(whole) <= max(whole) < 2**63
        )
    return len(kinds) <= 1


def _misfit(name: str, found: Mapping[int, Any], block: Block) -> ValueError:
    """In a column of plain values, a mix of types is more often a slip than meant."""
    words = {bool: "a boolean", str: "text", int: "a number", float: "a number"}
    firsts = {words[type(one)]: at for at, one in reversed(list(found.items())) if one is not None}
    if len(firsts) > 1:
        one, other = sorted(firsts, key=firsts.__getitem__)[:2]
        problem = f"The key /{name} holds {other} in {block.place(firsts[other])}, and {one} before that"
    else:
        at = max((at for at in found if isinstance(found[at], int)), key=lambda at: abs(found[at]))
        problem = (
            f"Column {name!r} holds {found[at]} in {block.place(at)}, which a float of 64 bits would round"
        )
    return ValueError(
        f"{problem}. Pass types={{{name!r}: 'json'}} to get the values as written, or 'string'."
    )
