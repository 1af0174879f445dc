"""Streams on a real Ray cluster of two nodes."""

import os
import signal
import sys
from collections import Counter

import datasets
import pytest
import ray
from hypothesis import given, reject, settings
from ray.cluster_utils import Cluster

from tests.plugins.huggingface import chains
from tests.streams.data import ids_of, numbered, parquet_bytes, read, streamed, write_shards
from tests.streams.test_source_plugin import IDS, install_example, write_orders
from tests.support.versions import needs
from trainhooks import Hooks
from trainhooks.plugins.huggingface import HuggingFaceDatasource

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def cluster():
    nodes = Cluster()
    try:
        for _ in range(2):
            nodes.add_node(num_cpus=1, object_store_memory=200 << 20, include_dashboard=False)
        ray.init(address=nodes.address, log_to_driver=False)
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        yield
    finally:
        ray.shutdown()
        nodes.shutdown()


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return chains.bases(tmp_path_factory.mktemp("bases"))


def ids(dataset):
    return [row["id"] for row in dataset.take_all()]


@settings(max_examples=20)
@given(recipe=chains.recipes)
def test_a_sample_of_chains(bases, recipe):
    try:
        dataset = chains.build(bases, recipe)
        expected = chains.iterated(chains.build(bases, recipe))  # iterating may advance a shuffle
    except Exception:
        reject()
    tables = read(dataset).to_ray().iter_batches(batch_size=None, batch_format="pyarrow")
    assert [row for table in tables for row in table.to_pylist()] == expected


@needs("ray", "2.61", "it may read in order to count")
def test_counts_are_known_without_reading(tmp_path):
    dataset = read(write_shards(tmp_path, [30, 5, 25], 10), columns=["id"]).to_ray()
    assert ids(dataset) == list(range(60))
    for path in tmp_path.iterdir():
        path.unlink()
    assert (dataset.count(), dataset.columns()) == (60, ["id"])
    assert dataset.size_bytes() >= 60 * 8


def test_the_datasource_uses_both_nodes(tmp_path):
    def where(row):
        return {"node": ray.get_runtime_context().get_node_id()}

    dataset = streamed(write_shards(tmp_path, [5] * 16)).filter(lambda row: row["id"] % 2).map(where)
    rows = ray.data.read_datasource(
        HuggingFaceDatasource(dataset, batch_size=3), override_num_blocks=16
    ).take_all()
    assert [row["id"] for row in rows] == list(range(1, 80, 2))
    assert len({row["node"] for row in rows}) == 2


def test_shuffled_empty_and_in_memory(tmp_path):
    order = ids(read(write_shards(tmp_path, [20] * 4), shuffle=True).to_ray())
    assert order != sorted(order) == list(range(80))
    assert read(write_shards(tmp_path / "empty", [0])).to_ray().take_all() == []
    in_memory = datasets.Dataset(numbered(0, 100_000)).shuffle(seed=0)
    tables = read(in_memory).to_ray().iter_batches(batch_size=None, batch_format="pyarrow")
    assert ids_of(tables) == in_memory.with_format("numpy")[:]["id"].tolist()


def test_a_limit_stops_early():
    def endless():
        for number in range(10**12):
            yield {"id": number}

    assert ids(read(datasets.IterableDataset.from_generator(endless)).to_ray().limit(5)) == [0, 1, 2, 3, 4]


def test_a_killed_worker_loses_and_repeats_nothing(tmp_path, monkeypatch):
    marker = tmp_path / "died"

    def die_once(row):
        if row["id"] == 390 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    # Small blocks, so that some have left the worker before it dies.
    monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 200)
    dataset = streamed(write_shards(tmp_path / "data", [200, 200], 5)).map(die_once)
    seen = ids(read(dataset, batch_size=5, shuffle=True, shuffle_window=16).to_ray())
    assert marker.exists()
    assert Counter(seen) == Counter(range(400))


def test_workers_get_the_token_retry_and_list_nothing(hub):
    hub.token = "hf_onlyTheDriverHasThis"
    hub.repos["org/data"] = {
        f"train-{at}.parquet": parquet_bytes(numbered(at * 9, at * 9 + 9)) for at in range(6)
    }
    dataset = read("org/data", token=hub.token, retries=4).to_ray()
    hub.requests.clear()
    hub.failures, hub.cuts = [429, 503], 1
    assert ids(dataset) == list(range(54))
    assert all("/resolve/" in path for _, path, _ in hub.requests)
    failing = read("org/data", token=hub.token, retries=0).to_ray()
    hub.failures = [503] * 99
    with pytest.raises(ConnectionError, match=r"train-\d\.parquet.*503") as error:
        failing.take_all()
    assert hub.token not in str(error.value)


def test_another_plugins_source(tmp_path, install):
    install_example(install)
    stream = Hooks(["sqlite"]).read_dataset(write_orders(tmp_path / "shop.db"), shuffle=True)
    # The workers started before the example was installed, so it travels with the tasks.
    ray.cloudpickle.register_pickle_by_value(sys.modules["trainhooks_sqlite"])
    order = ids(stream.to_ray())
    assert order != sorted(order) == IDS
