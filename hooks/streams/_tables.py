"""Cutting, joining and reordering Arrow tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_NUMBERS = pa.uint16(), pa.int32(), pa.uint32(), pa.int64(), pa.float32(), pa.float64()


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def concat(tables: Sequence[pa.Table]) -> pa.Table:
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


def rebatch(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Tables of exactly `size` rows, and then what is left."""
    held: list[pa.Table] = []
    missing = size
    for table in tables:
        start, rows = 0, table.num_rows
        while rows - start >= missing:
            yield concat([*held, table.slice(start, missing)])
            held, start, missing = [], start + missing, size
        if start < rows:
            held.append(table.slice(start))
            missing -= rows - start
    if held:
        yield concat(held)


def take_rows(table: pa.Table, indices: np.ndarray[Any, Any]) -> pa.Table:
    """`table.take(indices)`, for tables of any size.

    Arrow's own first joins all of a column's chunks, which copies the whole table for a few rows
    and overflows past 2 GB of text.
    """
    if 4 * len(indices) >= table.num_rows and table.get_total_buffer_size() < 1 << 30:
        return pa.table([_take(column, indices) for column in table.columns], schema=table.schema)
    batches = table.to_batches()
    starts = np.cumsum([0, *(batch.num_rows for batch in batches)])
    step = max(1, table.num_rows * (256 << 20) // max(table.get_total_buffer_size(), 1))
    parts = [_gather(batches, starts, indices[at : at + step]) for at in range(0, len(indices), step)]
    return pa.concat_tables(parts)


def _take(column: pa.ChunkedArray, indices: np.ndarray[Any, Any]) -> Any:
    """Arrow takes a list's numbers one by one. Seen as bytes, a row is one copy, which is far faster."""
    kind = column.type
    if not isinstance(kind, pa.ListType) or kind.value_type not in _NUMBERS or column.null_count:
        return column.take(indices)
    lists = column.combine_chunks()
    numbers, width = lists.values, kind.value_type.byte_width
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
