import numpy as np
import pyarrow as pa
import pytest

from trainhooks.streams import take_rows
from trainhooks.streams._outputs.tensors import Converter
from trainhooks.streams._tables import Slice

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
    assert [[part.tolist() for part in row] for row in Converter(None)([Slice(table, 1, 2)])["x"]] == rows[1:]


@pytest.mark.parametrize("nest", [lambda one: one, lambda one: pa.StructArray.from_arrays([one], ["inner"])])
@pytest.mark.parametrize("kind", [str, int])
def test_chunks_with_categories_of_their_own_can_be_reordered_and_converted(nest, kind):
    def shard(first):
        values = pa.array(map(kind, range(first, first + 100)))
        return pa.table(
            {"shop": nest(pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), values))}
        )

    table = pa.concat_tables(map(shard, (0, 100, 200)))
    assert take_rows(table, np.arange(300)[::-1]).to_pylist() == table.to_pylist()[::-1]
    assert list(Converter(None)([Slice(table, 0, 300)])["shop"]) == table["shop"].to_pylist()
