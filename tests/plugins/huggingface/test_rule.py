"""For a dataset object, the rows out are the rows that iterating it gives."""

import io
import logging
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from PIL import Image

from tests.plugins.huggingface import chains
from tests.streams.data import ids_of, numbered, read, rows_of, streamed, write_shards
from trainhooks import ConfigError
from trainhooks.plugins.huggingface import HuggingFaceDatasource


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return chains.bases(tmp_path_factory.mktemp("bases"))


def tasks_of(dataset, parallelism=100):
    return HuggingFaceDatasource(dataset).get_read_tasks(parallelism)


@pytest.mark.slow
@settings(max_examples=300)
@given(recipe=chains.recipes, batch_size=st.integers(1, 50), parallelism=st.integers(1, 12))
def test_any_chain_at_any_split(bases, recipe, batch_size, parallelism):
    try:
        dataset = chains.build(bases, recipe)
        expected = chains.iterated(chains.build(bases, recipe))  # iterating may advance a shuffle
    except Exception:
        reject()  # the library itself cannot run this chain
    batches = list(read(dataset, batch_size=batch_size))
    assert rows_of(batches) == expected
    assert all(batch.num_rows == batch_size for batch in batches[:-1])
    parts = [(task.metadata.num_rows, rows_of(task())) for task in tasks_of(dataset, parallelism)]
    assert [row for _, rows in parts for row in rows] == expected
    assert all(promised in (None, len(rows)) for promised, rows in parts)
    shuffled = read(dataset, shuffle=True, shuffle_window=7, columns=["id"])
    assert sorted(ids_of(shuffled)) == sorted(row["id"] for row in expected)


@pytest.mark.parametrize("step", ["filter", "map", "select", "cast", "reshard", "arrow filter"])
def test_safe_steps_split_by_row_group(bases, step):
    if step not in chains.STREAMING:
        pytest.skip("this version of datasets cannot build the step")
    assert len(tasks_of(chains.STREAMING[step](bases["parquet"]))) == 10


@pytest.mark.parametrize(
    ("step", "reason"), [("take", "Take"), ("map by index", "index"), ("map by batch", "batched")]
)
def test_other_steps_read_in_one_task_and_say_why(bases, caplog, step, reason):
    with caplog.at_level(logging.INFO, "trainhooks"):
        assert len(tasks_of(chains.STREAMING[step](bases["parquet"]))) == 1
    assert reason in caplog.text


def test_length_only_where_certain(bases):
    assert len(read(chains.STREAMING["map"](bases["parquet"]), batch_size=10)) == 5
    with pytest.raises(TypeError, match="no length"):
        len(read(chains.STREAMING["filter"](bases["parquet"])))


def test_set_epoch_after_read_dataset(bases):
    dataset = bases["parquet"].shuffle(seed=0, buffer_size=4)
    stream = read(dataset)
    first = rows_of(stream)
    dataset.set_epoch(1)
    assert first != rows_of(stream) == list(dataset)


def test_loaded_state_is_honoured_and_left_alone(bases):
    dataset = bases["parquet"].with_format(None)
    rows = iter(dataset)
    for _ in range(13):
        next(rows)
    resumed = bases["parquet"].with_format(None)
    resumed.load_state_dict(dataset.state_dict())
    stream = read(resumed)
    assert ids_of(stream) == ids_of(stream) == list(range(13, 45))


def test_load_dataset_options_are_honoured(tmp_path):
    pattern = write_shards(tmp_path, [6, 6])
    for options in ({"filters": [("id", ">", 4)]}, {"columns": ["text", "id"]}):
        dataset = datasets.load_dataset(
            "parquet", data_files=pattern, split="train", streaming=True, **options
        )
        assert rows_of(read(dataset)) == list(dataset)


def test_a_dict_needs_a_split():
    splits = datasets.DatasetDict(
        train=datasets.Dataset(numbered(0, 2)), test=datasets.Dataset(numbered(2, 3))
    )
    with pytest.raises(ConfigError, match=r"split=.*\['train', 'test'\]"):
        read(splits)
    assert ids_of(read(splits, split="test")) == [2]


def test_python_rows_and_shuffled_rows_are_not_a_chunk_each(bases):
    for dataset in (chains.STREAMING["map"](bases["generator"]), bases["indexed"].shuffle(seed=0)):
        (table,) = read(dataset)
        assert table["id"].num_chunks <= 3


def test_a_few_rows_of_a_large_chunked_dataset():
    dataset = datasets.concatenate_datasets(
        [datasets.Dataset(numbered(at, at + 500)) for at in range(0, 3000, 500)]
    )
    shuffled = dataset.shuffle(seed=0)
    assert rows_of(read(shuffled)) == shuffled.to_list()


def test_the_users_exception_keeps_its_type_and_names_the_file(tmp_path):
    dataset = streamed(write_shards(tmp_path, [3, 3])).map(lambda row: {"y": 1 / (row["id"] - 4)})
    with pytest.raises(ZeroDivisionError, match=r"001\.parquet"):
        list(read(dataset))


def test_values_of_mixed_types_name_their_column(bases):
    with pytest.raises(ValueError, match="'odd'"):
        list(read(bases["parquet"].map(lambda row: {"odd": "a" if row["id"] > 9 else 1})))


def test_a_stream_with_lambdas_pickles(bases):
    stream = read(chains.STREAMING["filter"](bases["parquet"]))
    assert rows_of(pickle.loads(pickle.dumps(stream))) == rows_of(stream)


@pytest.mark.parametrize("form", ["indexed", "streamed", "mapped", "parquet"])
def test_images_travel_as_bytes(tmp_path, form):
    path = tmp_path / "red.png"
    Image.new("RGB", (2, 3), "red").save(path)
    source = datasets.Dataset.from_dict({"image": [str(path)]}).cast_column("image", datasets.Image())
    if form == "parquet":
        pq.write_table(source.data.table, tmp_path / "images.parquet")
        source = tmp_path / "images.parquet"
    elif form != "indexed":
        source = source.to_iterable_dataset()
        source = source.map(lambda row: {"width": row["image"].width}) if form == "mapped" else source
    (row,) = rows_of(read(source))
    assert np.array(Image.open(io.BytesIO(row["image"]["bytes"])))[2, 1].tolist() == [255, 0, 0]


def test_audio_travels_as_bytes(tmp_path):
    path = tmp_path / "clip.wav"
    path.write_bytes(b"RIFF....WAVE")
    features = datasets.Features(audio=datasets.Audio(decode=False))
    table = pa.Table.from_pylist([{"audio": {"bytes": None, "path": str(path)}}], features.arrow_schema)
    assert rows_of(read(datasets.Dataset(table)))[0]["audio"]["bytes"] == b"RIFF....WAVE"


def test_a_dataset_whose_files_drift_names_file_and_column(tmp_path):
    pattern = write_shards(tmp_path, [2])
    pq.write_table(numbered(2, 4).set_column(0, "id", pa.array(["a", "b"])), tmp_path / "001.parquet")
    with pytest.raises(ValueError, match=r"'id' of .*001\.parquet"):
        list(read(streamed(pattern)))
    pq.write_table(numbered(2, 4).append_column("more", pa.array([1, 2])), tmp_path / "001.parquet")
    with pytest.raises(ValueError, match=r"001\.parquet has a column 'more'"):
        read(streamed(pattern))
