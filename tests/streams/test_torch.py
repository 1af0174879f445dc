"""`to_torch()`: tensors, transforms, workers, and what is left afterwards."""

import multiprocessing
import os
import threading
import time

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.streams.data import read, streamed, write_shards
from trainhooks import ConfigError, Hooks
from trainhooks.streams._threads import THREAD_NAME, chain_ahead


def first_batch(columns, features=None):
    dataset = (
        datasets.Dataset.from_dict(columns, features) if features else datasets.Dataset(pa.table(columns))
    )
    return next(iter(read(dataset, batch_size=2).to_torch()))


def readers():
    return [thread for thread in threading.enumerate() if thread.name.startswith(THREAD_NAME)]


def test_columns_become_tensors_or_lists():
    batch = first_batch(
        {
            "int": pa.array([1, 2], pa.int32()),
            "gap": [1.5, None],
            "flag": [True, False],
            "matrix": [[[1, 2]], [[3, 4]]],
            "fixed": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
            "ragged": [[1], [2, 3]],
            "text": ["007", None],
            "record": [{"a": 1}, {"a": 2}],
        }
    )
    assert batch["int"].dtype == torch.int32
    assert batch["gap"].isnan().tolist() == [False, True]
    assert batch["flag"].tolist() == [True, False]
    assert batch["matrix"].tolist() == [[[1, 2]], [[3, 4]]]
    assert (batch["fixed"].dtype, batch["fixed"].tolist()) == (torch.float32, [[1, 2], [3, 4]])
    assert [row.tolist() for row in batch["ragged"]] == [[1], [2, 3]]
    assert (batch["text"], batch["record"]) == (["007", None], [{"a": 1}, {"a": 2}])


def test_array_features_keep_their_shape():
    images = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    batch = first_batch({"image": images}, datasets.Features(image=datasets.Array2D((2, 3), "uint8")))
    assert torch.equal(batch["image"], torch.from_numpy(images))


def test_missing_whole_numbers_name_their_column():
    with pytest.raises(ValueError, match="'label' has missing values"):
        first_batch({"label": [1, None]})


def test_changing_a_batch_leaves_the_data_alone():
    batches = read(datasets.Dataset(pa.table({"id": [1, 2]})), batch_size=2).to_torch()
    next(iter(batches))["id"].zero_()
    assert next(iter(batches))["id"].tolist() == [1, 2]


def test_misuse(tmp_path):
    data = write_shards(tmp_path, [4])
    with pytest.raises(ConfigError, match="batch_size="):
        read(data).to_torch()
    with pytest.raises(TypeError, match="returned None"):
        list(read(data, batch_size=2).to_torch(lambda batch: None))
    with pytest.raises(TypeError, match="in place of a DataLoader"):
        list(torch.utils.data.DataLoader(read(data, batch_size=2).to_torch()))


def test_an_empty_epoch_is_an_error(tmp_path):
    data = write_shards(tmp_path, [3])
    for stream in (
        read(streamed(data).filter(lambda row: False), batch_size=2),
        read(data, batch_size=4, drop_last=True),
    ):
        with pytest.raises(ValueError, match="empty epoch"):
            list(stream.to_torch())


def test_epochs_differ_without_a_run_too(tmp_path):
    data = write_shards(tmp_path, [30])
    one, other = (
        read(data, batch_size=30, shuffle=True).to_torch(lambda b: b["id"].tolist()) for _ in range(2)
    )
    epochs = [list(one), list(one)]
    assert epochs[0] != epochs[1]
    assert epochs == [list(other), list(other)]


@pytest.mark.slow
def test_workers_keep_the_order_and_seed_each_batch(tmp_path):
    def augment(batch):
        return {
            "id": batch["id"].tolist(),
            "noise": torch.rand(1).item() + np.random.rand(),
            "pid": os.getpid(),
        }

    def two_epochs(workers):
        batches = read(data, batch_size=4, shuffle=True).to_torch(augment, workers=workers)
        return [*batches, *batches]

    data, generator = write_shards(tmp_path, [10, 10]), torch.get_rng_state()
    one, two = two_epochs(1), two_epochs(2)
    assert torch.equal(generator, torch.get_rng_state())
    assert [batch["id"] for batch in two] == [batch["id"] for batch in two_epochs(0)]
    assert [batch["noise"] for batch in one] == [batch["noise"] for batch in two]
    assert len({batch["noise"] for batch in two}) == 10
    assert len({batch["pid"] for batch in two[:5]} - {os.getpid()}) == 2


@pytest.mark.slow
@pytest.mark.parametrize("how", ["break", "held", "exception", "transform fails"])
@pytest.mark.parametrize(("workers", "shuffle"), [(0, False), (0, True), (2, True)])
def test_leaving_early_leaves_nothing_behind(tmp_path, how, workers, shuffle):
    hooks, before = Hooks(["huggingface"]), set(multiprocessing.active_children())
    window = {"shuffle": True, "shuffle_window": 8} if shuffle else {}
    stream = hooks.read_dataset(write_shards(tmp_path, [40] * 4, 5), batch_size=2, **window)
    batches = stream.to_torch(lambda batch: 1 / (how != "transform fails"), workers=workers)
    if how == "break":
        for _ in batches:
            break
    elif how == "held":
        with hooks.loop():
            held = iter(batches)
            next(held)
        assert not readers()
        assert len(list(held)) == 79
    else:
        with pytest.raises(ZeroDivisionError) as kept, hooks.loop() as loop:
            for batch in loop.iterations(batches):
                batch / 0
        assert kept.tb
    assert not readers()
    assert set(multiprocessing.active_children()) <= before


def test_reading_ahead_stops_at_its_bound():
    made = []

    def items():
        while True:
            made.append(1)
            yield 1

    reader = chain_ahead([items()], depth=3)
    for taken in range(1, 4):
        next(reader)
        while len(made) < taken + 3:
            time.sleep(0.001)
    reader.close()
    assert len(made) == 6


@pytest.mark.parametrize("kind", [pa.uint8(), pa.int16(), pa.int32(), pa.int64(), pa.float32(), pa.float64()])
def test_a_batch_from_the_middle_of_a_table_has_its_own_numbers(kind):
    pairs = [[n, n + 1] for n in range(6)]
    columns = {
        "one": pa.array(range(6), kind),
        "list": pa.array(pairs, pa.list_(kind)),
        "fixed": pa.array(pairs, pa.list_(kind, 2)),
    }
    *_, last = read(datasets.Dataset(pa.table(columns)), batch_size=2).to_torch()
    found = {name: tensor.tolist() for name, tensor in last.items()}
    assert found == {"one": [4, 5], "list": pairs[4:], "fixed": pairs[4:]}
