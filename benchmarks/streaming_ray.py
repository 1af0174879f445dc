"""Parquet into Ray Data, locally and over slow HTTP, beside Ray's own readers."""

import contextlib
import logging
import multiprocessing
import os
import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness import interleave, table, target
from benchmarks.streaming import ROWS, check, read, shards, streamed
from tests.support.hub_standin import HubStandIn

REPO = "bench/rows"


@contextlib.contextmanager
def warm_ray():
    import ray

    ray.init(include_dashboard=False, log_to_driver=False, object_store_memory=3 << 30)
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        yield ray
    finally:
        ray.shutdown()


def from_huggingface(dataset, **options):
    import ray

    # It asks huggingface.co for Parquet files even about local data. Answer as the Hub would.
    with mock.patch("requests.get", return_value=mock.Mock(status_code=404)):
        return ray.data.from_huggingface(dataset, **options)


def timed(make, rows=ROWS):
    """A contender: the seconds to describe a dataset and read it all into Ray's object store."""

    def measure():
        start = time.perf_counter()
        dataset = make().materialize()
        took = time.perf_counter() - start
        blocks = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
        check([np.array(block["id"]) for block in blocks], rows)
        return took

    return measure


def compare(title, contenders, rounds, slow=(), warm_up=1):
    """Time the contenders after a warm-up. Those in `slow` take so long that they run once, last."""
    quick = {name: measure for name, measure in contenders.items() if name not in slow}
    interleave(quick, warm_up)
    figures = interleave(quick, rounds) | {name: contenders[name]() for name in slow}
    ratios = {name: seconds / figures["trainhooks"] for name, seconds in figures.items()}
    table(
        title, ["reader", "seconds", "times ours"], [(name, figures[name], ratios[name]) for name in figures]
    )
    return ratios


def serve(files, connection):
    with HubStandIn({REPO: {Path(file).name: Path(file).read_bytes() for file in files}}) as hub:
        hub.commit(REPO)  # hashes the content now, not in a timed request
        hub.latency, hub.bandwidth = 0.04, 50e6
        connection.send(hub.url)
        connection.recv()


@contextlib.contextmanager
def slow_hub(files):
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(files, theirs), daemon=True)
    server.start()
    try:
        yield ours.recv()
    finally:
        ours.send(None)
        server.join()


def locally(ray, files):
    ratios = compare(
        "Local Parquet into Ray Data",
        {
            "trainhooks": timed(lambda: read(files).to_ray()),
            "from_huggingface, one block": timed(
                lambda: from_huggingface(streamed(files), override_num_blocks=1)
            ),
            "read_parquet": timed(lambda: ray.data.read_parquet(files)),
            "from_huggingface": timed(lambda: from_huggingface(streamed(files))),
        },
        rounds=5,
        slow=["from_huggingface"],
        warm_up=3,  # a new cluster's readers all get faster for this long
    )
    target("against from_huggingface as it comes", ratios["from_huggingface"], at_least=15)
    target("against from_huggingface at its best", ratios["from_huggingface, one block"], at_least=3)


def over_http(ray, files, url):
    import datasets
    from fsspec.implementations.http import HTTPFileSystem

    datasets.config.USE_PARQUET_EXPORT = False
    urls = [f"{url}/datasets/{REPO}/resolve/main/{Path(file).name}" for file in files]
    dataset = datasets.load_dataset(REPO, split="train", streaming=True)
    ratios = compare(
        "The same over HTTP, 40 ms and 50 MB/s a connection",
        {
            "trainhooks": timed(lambda: read(dataset).to_ray()),
            "trainhooks, from the Hub id": timed(lambda: read(REPO).to_ray()),
            "read_parquet": timed(lambda: ray.data.read_parquet(urls, filesystem=HTTPFileSystem())),
            "from_huggingface, one block": timed(lambda: from_huggingface(dataset, override_num_blocks=1)),
        },
        rounds=3,
        slow=["from_huggingface, one block"],
    )
    target("against from_huggingface at its best", ratios["from_huggingface, one block"], at_least=4)
    target("against read_parquet", ratios["read_parquet"], at_least=2)


def main():
    with shards() as files, slow_hub(files) as url:
        os.environ["HF_ENDPOINT"] = url  # before datasets is imported, here and in Ray's workers
        with warm_ray() as ray:
            locally(ray, files)
            over_http(ray, files, url)


if __name__ == "__main__":
    main()
