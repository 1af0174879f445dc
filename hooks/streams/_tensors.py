"""Arrow batches as dicts of tensors, a column at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ._tables import is_list

_DTYPES = {pa.from_numpy_dtype(dtype): dtype for dtype in map(np.dtype, ("u1", "i4", "i8", "f4", "f8"))}


@dataclass(frozen=True)
class Converter:
    transform: Callable[[dict[str, Any]], Any] | None

    def __call__(self, table: pa.Table) -> Any:
        columns = zip(table.schema.names, table.columns, strict=True)
        batch = {name: _column(name, column) for name, column in columns}
        if self.transform is None:
            return batch
        result = self.transform(batch)
        if result is None:
            raise TypeError("The stream's transform returned None. It must return the batch.")
        return result


def pinned(batch: Any) -> Any:
    """The batch in pinned memory, if this process uses CUDA. Otherwise pinning would start it on GPU 0."""
    return _pin(batch) if torch.cuda.is_initialized() else batch


def _pin(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.pin_memory() if value.device.type == "cpu" and not value.is_sparse else value
    if type(value) is dict:
        return {name: _pin(part) for name, part in value.items()}
    return type(value)(map(_pin, value)) if type(value) in (list, tuple) else value


def _column(name: str, column: pa.ChunkedArray) -> Any:
    if not _is_numeric(column.type):
        values = column.to_pylist()
        return [_parsed(one, column.type) for one in values] if _holds_json(column.type) else values
    return _tensors(name, column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks))


def _holds_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType) or any(
        _holds_json(kind.field(at).type) for at in range(kind.num_fields)
    )


def _parsed(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives its JSON type as text, also inside lists and structs."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _parsed(value[field.name], field.type) for field in kind}
    return [_parsed(one, kind.value_type) for one in value] if is_list(kind) else value


def _is_numeric(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return _is_numeric(kind.storage_type)
    if is_list(kind) or isinstance(kind, pa.DictionaryType):
        return _is_numeric(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _tensors(name: str, array: pa.Array) -> Any:
    """One tensor if all rows have one shape, and otherwise a list with an entry for each row."""
    if isinstance(array, pa.FixedShapeTensorArray) and not array.null_count:
        return torch.from_numpy(array.to_numpy_ndarray().copy())
    if isinstance(array, pa.ExtensionArray):
        return _tensors(name, array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _tensors(name, array.dictionary_decode())
    kind, rows = array.type, len(array)
    if array.null_count and not pa.types.is_floating(kind):
        raise ValueError(
            f"Column {name!r} has missing values, which a tensor of {kind} cannot hold. Fill them in, "
            "store the column as floats to get NaN, or leave it out with columns=."
        )
    if _is_plain(array):
        return _copied(array, 0, (rows,))
    if not is_list(kind):
        return torch.from_numpy(array.to_numpy(zero_copy_only=False, writable=True))
    if isinstance(kind, pa.FixedSizeListType):
        width = kind.list_size
        starts = [width * row for row in (array.offset, array.offset + rows)]
    else:
        offsets = array.offsets.to_numpy()
        starts, lengths = offsets.tolist(), offsets[1:] - offsets[:-1]
        width = int(lengths[0]) if rows and (lengths == lengths[0]).all() else None
    if width and _is_plain(array.values):
        return _copied(array.values, starts[0], (rows, width))
    # Not `flatten`, which takes longer than all the rest.
    values = _tensors(name, array.values.slice(starts[0], starts[-1] - starts[0]))
    if width is None:
        return [values[start - starts[0] : stop - starts[0]] for start, stop in pairwise(starts)]
    if isinstance(values, torch.Tensor):
        return values.view(rows, width, *values.shape[1:])
    return [values[row * width : (row + 1) * width] for row in range(rows)]


def _is_plain(array: pa.Array) -> bool:
    return (
        isinstance(array, pa.NumericArray)
        and array.type in _DTYPES
        and len(array) > 0
        and not array.null_count
    )


def _copied(array: pa.Array, start: int, shape: tuple[int, ...]) -> Any:
    """A copy: Arrow's memory is read-only, and a view would keep a whole shuffle window alive.

    Arrow's and torch's own calls would each hand the GIL to the reading threads, and wait to get it back.
    """
    dtype = _DTYPES[array.type]
    first = (array.offset + start) * dtype.itemsize
    content = bytearray(memoryview(array.buffers()[1])[first : first + math.prod(shape) * dtype.itemsize])
    return torch.from_numpy(np.ndarray(shape, dtype, content))
