"""Cutting, joining and reordering Arrow tables."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_NUMBERS = pa.uint16(), pa.int32(), pa.uint32(), pa.int64(), pa.float32(), pa.float64()


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


class Slice(NamedTuple):
    """Rows of a table. It is far cheaper to make than Arrow's own."""

    table: pa.Table
    start: int
    size: int


def concat(slices: Sequence[Slice]) -> pa.Table:
    tables = [table.slice(start, size) for table, start, size in slices]
    if len(tables) == 1:
        return tables[0]
    try:
        # Schemas differ only where the source declares none.
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        cause = re.sub(r"Field (.+) has", r"Column '\1' has", str(error))
        raise ValueError(
            f"The rows do not fit one table: {cause}. Give it one type, or leave it out with columns=."
        ) from error


def take_rows(table: pa.Table, indices: np.ndarray[Any, Any]) -> pa.Table:
    """`table.take(indices)`, for tables of any size.

    Arrow's own first joins all of a column's chunks, which copies the whole table for a few rows
    and overflows past 2 GB of text.
    """
    if "dictionary<" in str(table.schema.types):
        table = table.cast(pa.schema(map(widened, table.schema), table.schema.metadata))
    if 4 * len(indices) >= table.num_rows and table.get_total_buffer_size() < 1 << 30:
        return pa.table([_take(column, indices) for column in table.columns], schema=table.schema)
    batches = table.to_batches()
    starts = np.cumsum([0, *(batch.num_rows for batch in batches)])
    step = max(1, table.num_rows * (256 << 20) // max(table.get_total_buffer_size(), 1))
    parts = [_gather(batches, starts, indices[at : at + step]) for at in range(0, len(indices), step)]
    return pa.concat_tables(parts)


def widened(field: pa.Field) -> pa.Field:
    """Joining chunks merges their categories, which may be more than their small indices can number."""
    kind = field.type
    if isinstance(kind, pa.DictionaryType) and kind.index_type.bit_width < 32:
        return field.with_type(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
    if isinstance(kind, pa.StructType):
        return field.with_type(pa.struct(map(widened, kind)))
    return field.with_type(pa.list_(widened(kind.value_field))) if isinstance(kind, pa.ListType) else field


def _take(column: pa.ChunkedArray, indices: np.ndarray[Any, Any]) -> Any:
    """Arrow takes a list's numbers one by one. Seen as bytes, a row is one copy, which is far faster."""
    kind = column.type
    if not isinstance(kind, pa.ListType) or kind.value_type not in _NUMBERS or column.null_count:
        return column.take(indices)
    lists = column.combine_chunks()
    numbers = lists.values
    width = kind.value_type.byte_width
    if numbers.null_count or not len(numbers):
        return lists.take(indices)
    starts = pa.py_buffer((lists.offsets.to_numpy().astype(np.int64) + numbers.offset) * width)
    rows = pa.Array.from_buffers(pa.large_binary(), len(lists), [None, starts, numbers.buffers()[1]])
    _, starts, content = rows.take(indices).buffers()
    offsets = np.frombuffer(starts, np.int64, len(indices) + 1) // width
    numbers = pa.Array.from_buffers(kind.value_type, offsets[-1], [None, content])
    return pa.ListArray.from_arrays(offsets, numbers, kind)


def _gather(batches: list[Any], starts: np.ndarray[Any, Any], indices: np.ndarray[Any, Any]) -> pa.Table:
    order = np.argsort(indices, kind="stable")
    ascending = indices[order].astype(np.int64)
    cuts = np.searchsorted(ascending, starts)
    within = pa.array(ascending - np.repeat(starts[:-1], np.diff(cuts)))
    taken = [batches[at].take(within[cuts[at] : cuts[at + 1]]) for at in np.flatnonzero(np.diff(cuts))]
    return pa.Table.from_batches(taken).take(np.argsort(order))
