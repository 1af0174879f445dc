"""JSON values arrive as they were written."""

import gzip
import json
import pickle

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streams.data import read, rows_of
from trainhooks.plugins.huggingface._formats import sequential
from trainhooks.plugins.huggingface._io import decoding

CALLS = [{"arguments": 3}, {"arguments": "three"}, {"arguments": {"count": 3}}]
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("a0:-é", max_size=3)
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


def lines(values):
    return "".join(json.dumps({"id": at, "v": value}) + "\n" for at, value in enumerate(values))


def column(source, **options):
    return [row["v"] for row in rows_of(read(source, **options))]


@pytest.mark.parametrize("block", [1, 1 << 20])
@pytest.mark.parametrize(
    "values",
    [
        CALLS,
        [[{"content": "hi"}, {"content": [{"type": "text", "text": "hello"}]}]],
        [{"a": "x"}, {"b": "y"}, {"a": None}, {}, None],
        ["hi", ["there"]],
        [[2**53 + 1, 0.5]],
        [{"n": 10**30}],
        [[None, 1]],
    ],
    ids=str,
)
def test_values_as_written(write, monkeypatch, values, block):
    monkeypatch.setattr(decoding, "BLOCK_CHARS", block)
    stream = read(write({"a.jsonl": lines(values * 3)}), batch_size=9 * len(values), shuffle=True)
    rows = sorted(rows_of(pickle.loads(pickle.dumps(stream))), key=lambda row: row["id"])
    assert [row["v"] for row in rows] == values * 3


@pytest.mark.slow
@settings(max_examples=150)
@given(values=st.lists(VALUES, min_size=1, max_size=5), block=st.sampled_from([1, 1 << 20]))
def test_any_nested_value_is_exact_or_refused(tmp_path_factory, values, block):
    values = [{"x": value} for value in values]
    path = tmp_path_factory.mktemp("json") / "a.jsonl"
    path.write_text(lines(values))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "BLOCK_CHARS", block)
        try:
            assert column(path) == values
        except ValueError as error:  # a long whole number, and a fraction in another block
            assert block == 1 and "not in range" in str(error)


def test_values_reach_a_training_batch(write):
    (batch,) = read(write({"a.jsonl": lines(CALLS)}), batch_size=3).to_torch()
    assert batch["v"] == CALLS


def test_objects_with_the_same_keys_stay_structs(write):
    (table,) = read(write({"a.jsonl": lines([{"a": 1, "b": None}, {"b": "x", "a": None}])}))
    assert table["v"].type == pa.struct({"a": pa.int64(), "b": pa.string()})


def test_a_column_that_is_left_out_or_declared_cannot_fail(write):
    values = [1, "one", 10**30, True, None]
    folder = write({"a.jsonl": lines(values)})
    with pytest.raises(ValueError, match=r"text in line 2 of .*types=\{'v': 'json'\}"):
        read(folder)
    assert rows_of(read(folder, columns=["id"])) == [{"id": at} for at in range(5)]
    assert column(folder, types={"v": "json"}) == values
    assert column(folder, types={"v": "string"}) == ["1", "one", str(10**30), "true", None]
    write({"a.jsonl": lines(CALLS)})
    assert list(map(json.loads, column(folder, types={"v": "string"}))) == CALLS


def test_objects_that_differ_only_past_the_scan(write, monkeypatch, caplog):
    monkeypatch.setattr(sequential, "SCAN_BYTES", {False: 0})
    monkeypatch.setattr(sequential, "SAMPLED_FILES", 1)
    folder = write({"a.jsonl": lines([{"a": 1, "b": 2}]), "b.jsonl": lines([{"a": 1}])})
    assert column(folder)[1] == {"a": 1, "b": None}
    assert "lack keys" in caplog.text
    write({"b.jsonl": lines([{"a": 1, "b": 2, "c": 3}])})
    with pytest.raises(ValueError, match=r"line 1 of .*b\.jsonl.*'json'"):
        column(folder)
    assert column(folder, types={"v": "json"})[1] == {"a": 1, "b": 2, "c": 3}


@pytest.mark.parametrize("broken", ['{"v": oops}', '{"v": 1', "[1]", '{"v": 1, "v": 2}', r'{"v": "\ud83d"}'])
@pytest.mark.parametrize("before", [1, 57])
def test_an_error_gives_the_files_own_line(write, monkeypatch, broken, before):
    monkeypatch.setattr(decoding, "BLOCK_CHARS", 100)
    content = "\n" + lines(["x"] * before) + "\n" + broken + "\n" + lines(["x"])
    with pytest.raises(ValueError, match=rf"line {before + 3} of .*a\.jsonl"):
        read(write({"a.jsonl": content}))


@pytest.mark.parametrize("before", [0, 1, 9])
def test_an_overlong_line_is_named_as_that(write, monkeypatch, before):
    monkeypatch.setattr(decoding, "BLOCK_CHARS", 16)
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARS", 64)
    content = gzip.compress(lines(["x"] * before + ["x" * 500, "x"]).encode())
    with pytest.raises(ValueError, match=rf"Line {before + 1} of .*a\.jsonl\.gz is longer than"):
        read(write({"a.jsonl.gz": content}))


def test_a_list_of_strings(write):
    assert rows_of(read(write({"a.json": '["one", "two"]'}))) == [{"text": "one"}, {"text": "two"}]
