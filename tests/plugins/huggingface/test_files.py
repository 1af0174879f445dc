"""Paths, formats and schemas."""

import bz2
import gzip
import io
import json
import lzma
import os
import zipfile
from datetime import datetime

import datasets
import fsspec
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.streams.data import ids_of, numbered, parquet_bytes, read, rows_of, write_shards
from trainhooks import ConfigError, Hooks, hookimpl
from trainhooks.plugins.huggingface._formats import sequential as _sequential


def zipped(content):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows", content)
    return sink.getvalue()


COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    ".lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
    ".zip": zipped,
}


def arrow_bytes(new):
    sink, table = io.BytesIO(), pa.table({"id": [1, 2]})
    with new(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


CONTENTS = {
    "csv": b"id\n1\n2\n",
    "jsonl": b'{"id": 1}\n{"id": 2}\n',
    "json": b'[{"id": 1}, {"id": 2}]',
    "arrow": arrow_bytes(pa.ipc.new_stream),
    "feather": arrow_bytes(pa.ipc.new_file),
}


@pytest.mark.slow
@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("kind", CONTENTS)
def test_every_format_and_compression(tmp_path, kind, compression):
    path = tmp_path / f"rows.{kind}{compression}"
    content = COMPRESSORS[compression](CONTENTS[kind])
    path.write_bytes(content)
    assert (ids_of(read(path)), len(read(path, batch_size=1))) == ([1, 2], 2)
    if compression:
        path.write_bytes(content[: len(content) * 2 // 3])
        with pytest.raises((OSError, ValueError), match=path.name):
            list(read(path))


def test_files_folders_globs_and_lists(tmp_path, monkeypatch):
    pattern = write_shards(tmp_path / "set [1]", [3, 0, 4], row_group_size=2)
    (tmp_path / "set [1]" / "README.md").write_text("notes")
    (tmp_path / "set [1]" / "_metadata.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    for source in (
        tmp_path / "set [1]",
        "set [1]/",
        "**/*.parquet",
        ["set [1]/000.parquet", "*/002.parquet"],
    ):
        assert ids_of(read(source)) == list(range(7))
    assert ids_of(read(pattern)) == list(range(7))
    assert next(iter(read("set [1]", columns=["text", "id"]))).schema.names == ["text", "id"]


def test_a_store_that_fsspec_reaches():
    for at in range(2):
        fsspec.filesystem("memory").pipe(f"/bucket/rows/{at}.parquet", parquet_bytes(numbered(at, at + 1)))
    assert ids_of(read("memory://bucket/rows")) == ids_of(read("memory://bucket/rows/*.parquet")) == [0, 1]
    assert ids_of(read("memory://bucket/rows/1.parquet")) == [1]


def test_a_folder_with_splits_needs_one_chosen(tmp_path):
    pq.write_table(numbered(0, 2), tmp_path / "train-0.parquet")
    pq.write_table(numbered(2, 3), tmp_path / "val.parquet")
    with pytest.raises(ConfigError, match=r"\['train', 'validation'\]"):
        read(tmp_path)
    assert ids_of(read(tmp_path, split="val")) == [2]


def test_a_folder_from_save_to_disk(tmp_path):
    datasets.Dataset(numbered(0, 3)).save_to_disk(tmp_path)
    assert ids_of(read(tmp_path)) == [0, 1, 2]


def test_other_sources_are_left_to_other_plugins():
    class Anything:
        @hookimpl
        def read_dataset(self, source):
            return "not ours"

    hooks = Hooks(["huggingface", Anything()])
    for source in (42, {"a": 1}, [1], "warehouse://table", "mnist"):
        assert hooks.read_dataset(source, its_own_option=1) == "not ours"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shufle_window": 3}, "Did you mean 'shuffle_window'"),
        ({"sep": ";"}, "Did you mean 'delimiter'"),
        ({"batch_size": 0}, "batch_size"),
        ({"columns": "id"}, "columns"),
        ({"columns": ["txet"]}, "Did you mean 'text'"),
        ({"shuffle_window": 5}, "shuffle=True"),
        ({"delimiter": ";"}, "does not apply to Parquet"),
        ({"revision": "main"}, "does not apply to files"),
        ({"format": "xlsx"}, "one of parquet"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        read(write_shards(tmp_path, [1]), **options)


def test_missing_mixed_broken_and_changed_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="No file matches"):
        read(tmp_path / "*.parquet")
    with pytest.raises(FileNotFoundError, match="holds no"):
        read(tmp_path)
    stream = read(write_shards(tmp_path, [5]))
    path = tmp_path / "000.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(OSError, match=r"000\.parquet changed"):
        list(stream)
    with pytest.raises(ValueError, match=r"000\.parquet is not a whole Parquet file"):
        read(path)
    (tmp_path / "labels.csv").write_text("a\n1\n")
    with pytest.raises(ConfigError, match="several formats"):
        read(tmp_path)


def write_as(kind, folder, shards):
    for number, rows in enumerate(shards):
        path = folder / f"{number}.{kind}"
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        elif kind == "feather":
            pyarrow.feather.write_feather(pa.Table.from_pylist(rows), path)
        elif kind == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            lines = [rows[0], *(["" if cell is None else cell for cell in row.values()] for row in rows)]
            path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return folder


@pytest.mark.parametrize("kind", ["parquet", "feather", "jsonl", "csv"])
def test_drifting_schemas_widen(tmp_path, kind):
    stream = read(
        write_as(kind, tmp_path, [[{"a": None, "b": 1}], [{"a": "x", "b": 1.5, "c": True}]]), batch_size=1
    )
    assert rows_of(stream) == [{"a": None, "b": 1.0, "c": None}, {"a": "x", "b": 1.5, "c": True}]
    assert rows_of(read(tmp_path, columns=["c"])) == [{"c": None}, {"c": True}]
    assert {tuple(table.schema.types) for table in stream} == {(pa.string(), pa.float64(), pa.bool_())}


@pytest.mark.parametrize("kind", ["parquet", "feather", "jsonl"])
@pytest.mark.parametrize(("first", "second", "culprit"), [(1, "x", 1), (2**53 + 1, 0.5, 0)])
def test_drift_that_would_change_values_names_file_and_column(tmp_path, kind, first, second, culprit):
    folder = write_as(kind, tmp_path, [[{"id": 0, "v": first}], [{"id": 1, "v": second}]])
    with pytest.raises(ValueError, match=rf"'v'.*{culprit}\.{kind}"):
        list(read(folder))
    assert ids_of(read(folder, columns=["id"])) == [0, 1]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("late", "types"),
    [({"v": "007"}, None), ({"v": 1.5}, {"v": "float64"}), ({"v": 1, "w": 2}, {"w": "int64"})],
)
def test_drift_beyond_the_scan_of_large_data_fails_or_is_declared(tmp_path, monkeypatch, kind, late, types):
    monkeypatch.setattr(_sequential, "SCAN_BYTES", {False: 0})
    monkeypatch.setattr(_sequential, "SAMPLED_FILES", 1)
    folder = write_as(kind, tmp_path, [[{"v": 1}], [late]])
    with pytest.raises(ValueError, match=rf"1\.{kind}") as error:
        list(read(folder))
    assert repr(list(late)[-1]) in str(error.value)
    if types:
        assert rows_of(read(folder, types=types))[1] == late


def test_pickled_columns_are_refused(tmp_path):
    field = pa.field(
        "blob", pa.large_binary(), metadata={"ARROW:extension:name": "ray.data.arrow_pickled_object"}
    )
    pq.write_table(pa.table([[b"x"]], pa.schema([field])), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="pickled"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz", "a.parquet", "a.arrow", "a.txt", "a.tar", "a.png"])
def test_a_git_lfs_pointer_is_named_as_one(write, name):
    with pytest.raises(ValueError, match="Git LFS pointer"):
        list(read(write({name: "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 4096\n"})))


@pytest.mark.parametrize("form", ["parquet", "feather", "dataset"])
def test_view_types_can_be_shuffled(tmp_path, form):
    rows = [{"text": text, "inner": {"raw": text.encode()}} for text in "abc"]
    schema = pa.schema({"text": pa.string_view(), "inner": pa.struct({"raw": pa.binary_view()})})
    table, source = pa.Table.from_pylist(rows, schema), tmp_path / f"a.{form}"
    if form == "dataset":
        source = datasets.Dataset(table).shuffle(seed=1)
    else:
        (pq.write_table if form == "parquet" else pyarrow.feather.write_feather)(table, source)
    assert sorted(rows_of(read(source, shuffle=True)), key=str) == rows


@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_shards_with_their_own_categories_can_be_shuffled(tmp_path, kind):
    shops = [f"shop {number}" for number in range(300)]
    for start in range(0, 300, 100):
        column = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), shops[start : start + 100])
        writer = pq.write_table if kind == "parquet" else pyarrow.feather.write_feather
        writer(pa.table({"shop": column}), tmp_path / f"{start}.{kind}")
    assert sorted(row["shop"] for row in rows_of(read(tmp_path, shuffle=True))) == sorted(shops)


def test_int96_timestamps_never_wrap_around(write):
    def stored(moment):
        return write(
            {"a.parquet": parquet_bytes(pa.table({"at": [moment]}), use_deprecated_int96_timestamps=True)}
        )

    (table,) = read(stored(datetime(2020, 1, 2)))
    assert (table["at"].type, table["at"].to_pylist()) == (pa.timestamp("ns"), [datetime(2020, 1, 2)])
    folder = stored(datetime(9999, 12, 31))
    with pytest.raises(ValueError, match=r"'at' of .* INT96 .*timestamp\[us\]"):
        list(read(folder))
    assert rows_of(read(folder, types={"at": "timestamp[us]"})) == [{"at": datetime(9999, 12, 31)}]


def test_escaped_and_chained_urls(write):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("zip/a.csv", "id\n1\n")
        archive.writestr("zip/b.csv", "id\n2\n")
    folder = write({"my data/a.csv": "id\n1\n2\n", "rows.zip": sink.getvalue()})
    fsspec.filesystem("memory").pipe({"/mem/a.csv": b"id\n1\n2\n", "/two words/a.csv": b"id\n1\n2\n"})
    for url in (
        (folder / "my data").as_uri(),
        (folder / "my data/a.csv").as_uri(),
        "memory://mem",
        "memory://two%20words/",
        "simplecache::memory://mem",
        *(f"zip://{inside}::{folder}/rows.zip" for inside in ("zip", "", "zip/*.csv")),
    ):
        assert ids_of(read(url)) == [1, 2], url


def test_the_hubs_offline_mode_leaves_other_servers_readable(write, web, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write({"a.csv": "id\n1\n"})
    assert ids_of(read(f"{web}/a.csv")) == [1]
    with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE"):
        read("org/data")


@pytest.mark.parametrize("place", ["disk", "web", "store"])
@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_file_replaced_by_one_of_equal_size_is_refused_and_a_touched_one_is_not(tmp_path, web, kind, place):
    path = write_as(kind, tmp_path, [[{"id": 1}]]) / f"0.{kind}"
    stream = read({"disk": path, "web": f"{web}/{path.name}", "store": f"local://{path}"}[place])
    os.utime(path, (10, 10))
    assert ids_of(stream) == [1]
    write_as(kind, tmp_path, [[{"id": 2}]])
    with pytest.raises(OSError, match="changed after read_dataset, though not in size"):
        list(stream)
