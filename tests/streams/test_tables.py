import numpy as np
import pyarrow as pa
import pytest

from trainhooks.streams import take_rows
from trainhooks.streams._tensors import Converter

ROWS = [[9], [1, 2], [], [3], [4, 5, 6]]


@pytest.mark.parametrize("kind", [pa.uint16(), pa.int64(), pa.float32(), pa.int8()], ids=str)
@pytest.mark.parametrize("rows", [ROWS, [*ROWS, None], [*ROWS, [None]], [[]] * 5], ids=str)
@pytest.mark.parametrize("indices", [[3, 0, 0, 2, 1], [1, 1]], ids=str)
def test_take_rows_gives_what_arrow_gives_for_sliced_lists(kind, rows, indices):
    table = pa.table({"lists": pa.array(rows, pa.list_(pa.field("element", kind)))}).slice(1)
    for whole in (table, pa.concat_tables([table, table])):
        taken = take_rows(whole, np.array(indices))
        taken.validate(full=True)
        assert taken.equals(whole.take(indices))


@pytest.mark.parametrize("inner", [[[1, 2], [3, 4]], [[1], [2, 3]]], ids=["even", "ragged"])
@pytest.mark.parametrize("size", [2, -1], ids=["fixed", "any"])
def test_a_slice_of_nested_lists_becomes_tensors(inner, size):
    rows = [[[0], [0]], inner, inner[::-1]]
    table = pa.table({"x": pa.array(rows, pa.list_(pa.list_(pa.int64()), size))})
    assert [[part.tolist() for part in row] for row in Converter(None)(table.slice(1))["x"]] == rows[1:]
