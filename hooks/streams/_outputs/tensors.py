"""Arrow batches as dicts of tensors, a column at a time."""

import json
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .._tables import Slice, concat, is_list, widened


class Converter:
    """Batch after batch is cut from one table, so each column is looked at only once."""

    def __init__(self, transform: Callable[[dict[str, Any]], Any] | None) -> None:
        self._transform = transform
        self._table = None
        self._cutters: dict[str, Callable[[int, int], Any]] = {}

    def __call__(self, slices: Sequence[Slice]) -> Any:
        table, start, size = (
            slices[0] if len(slices) == 1 else (concat(slices), 0, sum(one.size for one in slices))
        )
        if table is not self._table:
            self._table = table
            self._cutters = {field.name: _cutter(field, table[at]) for at, field in enumerate(table.schema)}
        batch = {name: cut(start, size) for name, cut in self._cutters.items()}
        result = self._transform(batch) if self._transform else batch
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


def _cutter(field: pa.Field, column: pa.ChunkedArray) -> Callable[[int, int], Any]:
    """A function that gives the column's part of the batch of so many rows from a row on."""
    kind = field.type
    if _holds_json(kind):
        return lambda start, size: [_parsed(one, kind) for one in column.slice(start, size).to_pylist()]
    if not _is_numeric(kind):
        return lambda start, size: column.slice(start, size).to_pylist()
    if column.num_chunks > 1 and "dictionary<" in str(kind):
        column = column.cast(widened(field).type)
    array = column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)
    numbers = _as_array(array)
    if numbers is None:
        return lambda start, size: _tensors(field.name, array.slice(start, size))
    # A copy: Arrow's memory is read-only, and a view would keep a whole shuffle window alive.
    return lambda start, size: torch.from_numpy(numbers[start : start + size].copy())


def _as_array(array: pa.Array) -> np.ndarray[Any, Any] | None:
    """A view of the numbers, if none is missing and all rows have one shape."""
    if array.null_count or not len(array):
        return None
    if isinstance(array, pa.NumericArray):
        return np.asarray(array)
    if not is_list(array.type):
        return None
    starts = _starts(array)
    inner = None if np.ptp(np.diff(starts)) else _as_array(array.values[starts[0] : starts[-1]])
    return None if inner is None else inner.reshape(len(array), -1, *inner.shape[1:])


def _starts(lists: pa.Array) -> Any:
    """Where each list begins among the values, and where the last one ends."""
    if isinstance(lists, pa.FixedSizeListArray):
        return np.arange(lists.offset, lists.offset + len(lists) + 1) * lists.type.list_size
    return lists.offsets.to_numpy()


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
    kind = array.type
    if array.null_count and not pa.types.is_floating(kind):
        raise ValueError(
            f"Column {name!r} has missing values, which a tensor of {kind} cannot hold. Fill them in, "
            "store the column as floats to get NaN, or leave it out with columns=."
        )
    if not is_list(kind):
        return torch.from_numpy(array.to_numpy(zero_copy_only=False, writable=True))
    starts = _starts(array)
    # Not `flatten`, which takes longer than all the rest.
    values = _tensors(name, array.values[starts[0] : starts[-1]])
    if isinstance(values, torch.Tensor) and len(array) and not np.ptp(np.diff(starts)):
        return values.view(len(array), starts[1] - starts[0], *values.shape[1:])
    return [values[start:stop] for start, stop in pairwise((starts - starts[0]).tolist())]
