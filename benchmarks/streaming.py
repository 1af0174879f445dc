"""Streams without Ray: reading, feeding torch, resuming, mixing and memory."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections import deque
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.parquet as pq

from benchmarks.harness import interleave, megabytes, table, target
from trainhooks import Hooks

FILES, ROWS, ROW_GROUP, BATCH = 16, 1_000_000, 4096, 256


@contextlib.contextmanager
def shards(rows=ROWS, row_group=ROW_GROUP):
    """Parquet files sorted by label, of about 450 bytes a row: an id, a label, 64 floats and a text."""
    random, each = np.random.default_rng(0), rows // FILES
    with tempfile.TemporaryDirectory() as folder:
        for number in range(FILES):
            letters = random.integers(97, 123, (each, 176), dtype=np.uint8)
            columns = {
                "id": np.arange(number * each, (number + 1) * each),
                "label": np.full(each, number),
                "features": pa.FixedSizeListArray.from_arrays(random.random(each * 64, np.float32), 64),
                "text": pa.array(letters.view("S176").ravel()).cast(pa.string()),
            }
            path = f"{folder}/train-{number:02}.parquet"
            pq.write_table(pa.table(columns), path, row_group, use_dictionary=["label"])
        yield sorted(map(str, Path(folder).iterdir()))


def read(source, **options):
    return Hooks(["huggingface"]).read_dataset(source, **options)


def streamed(files):
    import datasets

    datasets.disable_progress_bars()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # a pause after a shuffled pass, not work
    return datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)


def check(ids, rows=ROWS):
    assert np.array_equal(np.sort(np.concatenate(ids)), np.arange(rows)), "the rows differ"


def reading(files):
    def timed(tables):
        start = time.perf_counter()
        ids = [np.array(one["id"]) for one in tables()]
        took = time.perf_counter() - start
        check(ids)
        return took

    figures = interleave(
        {
            "trainhooks": lambda: timed(lambda: read(files)),
            "pyarrow with threads": lambda: timed(lambda: pyarrow.dataset.dataset(files).to_batches()),
            "datasets, Arrow batches": lambda: timed(lambda: streamed(files).with_format("arrow").iter(4096)),
        },
        rounds=5,
    )
    size = sum(map(os.path.getsize, files)) / 1e6
    table(f"Reading {size:.0f} MB of local Parquet", ["reader", "seconds"], figures.items())
    target("time against pyarrow", figures["trainhooks"] / figures["pyarrow with threads"], at_most=2)


def feeding(files):
    import torch
    from torch.utils.data import DataLoader

    def rate(batches, count=None):
        start = time.perf_counter()
        ids = []
        for batch in islice(batches(), count):
            assert batch["features"].shape == (len(batch["text"]), 64)
            ids.append(batch["id"].numpy())
        took = time.perf_counter() - start
        rows = np.concatenate(ids)
        assert len(np.unique(rows)) == len(rows) == (count * BATCH if count else ROWS)
        return len(rows) / took

    def shuffled():
        return streamed(files).shuffle(seed=0, buffer_size=10_000)

    def arrow_batched():
        for one in shuffled().with_format("arrow").iter(BATCH):
            one = one.combine_chunks()
            yield {
                "id": torch.tensor(one["id"].to_numpy()),
                "label": torch.tensor(one["label"].to_numpy()),
                "features": torch.tensor(pc.list_flatten(one["features"]).to_numpy()).reshape(-1, 64),
                "text": one["text"].to_pylist(),
            }

    # The DataLoader would take minutes over all rows, so it reads the first 200 batches.
    figures = interleave(
        {
            "trainhooks": lambda: rate(lambda: read(files, batch_size=BATCH, shuffle=True).to_torch()),
            "datasets and DataLoader": lambda: rate(
                lambda: DataLoader(shuffled().with_format("torch"), BATCH), 200
            ),
            "datasets, Arrow batches": lambda: rate(arrow_batched),
        },
        rounds=3,
    )
    table(f"Shuffled batches of {BATCH} as tensors", ["feed", "rows a second"], figures.items())
    target(
        "rate against the DataLoader", figures["trainhooks"] / figures["datasets and DataLoader"], at_least=10
    )
    target(
        "rate against Arrow batches", figures["trainhooks"] / figures["datasets, Arrow batches"], at_least=1.5
    )


def overhead(files):
    """The CPU time of all threads, beside that of the work which no reader can avoid."""

    def necessary():
        for file in files:
            rows = pq.read_table(file, use_threads=False, pre_buffer=False)
            texts = rows.take(np.random.permutation(rows.num_rows))["text"]
            for first in range(0, len(texts), BATCH):
                texts.slice(first, BATCH).to_pylist()

    def cpu_seconds(work):
        start = time.process_time()
        work()
        return time.process_time() - start

    batches = read(files, batch_size=BATCH, shuffle=True).to_torch()
    figures = interleave(
        {
            "trainhooks": lambda: cpu_seconds(lambda: deque(batches, 0)),
            "decoding, one permutation and the strings": lambda: cpu_seconds(necessary),
        },
        rounds=5,
    )
    table(f"Shuffled batches of {BATCH} as tensors", ["work", "CPU seconds"], figures.items())
    ours, least = figures.values()
    target("CPU against the necessary work", ours / least, at_most=1.3)


def resuming(files):
    """Returns the seconds for a whole epoch, and from a new `Hooks` to the first batch after 90% of it."""
    saved = {}

    def run(state=None):
        start = time.perf_counter()
        hooks = Hooks(["huggingface"])
        batches = hooks.read_dataset(files, batch_size=BATCH, shuffle=True).to_torch()
        stop = len(batches) * 9 // 10
        if state:
            hooks.load_state_dict(state)
        with hooks.loop() as loop:
            for number, batch in enumerate(loop.iterations(batches), 1):
                if state:
                    took = time.perf_counter() - start
                    assert batch["id"].equal(saved["next"])
                    return took
                if number == stop:
                    saved["state"] = hooks.state_dict()
                elif number == stop + 1:
                    saved["next"] = batch["id"]
        return time.perf_counter() - start

    figures = interleave({"epoch": run, "resume": lambda: run(saved["state"])}, rounds=5)
    return figures["epoch"], figures["resume"]


def mixing(files):
    def distance(labels):
        shares = [np.bincount(batch, minlength=FILES) / BATCH for batch in islice(labels, 400)]
        return float(np.abs(np.array(shares) - 1 / FILES).sum(axis=1).mean() / 2)

    def labels(tables):
        return (one["label"].to_numpy() for one in tables)

    theirs = streamed(files).select_columns("label").shuffle(seed=0, buffer_size=10_000).with_format("arrow")
    rows = [
        ("unshuffled", distance(labels(read(files, batch_size=BATCH)))),
        ("datasets, buffer of 10,000", distance(labels(theirs.iter(BATCH)))),
        ("trainhooks", distance(labels(read(files, batch_size=BATCH, shuffle=True)))),
        ("a full shuffle", distance(iter(np.random.default_rng(0).integers(FILES, size=(400, BATCH))))),
    ]
    table("One class to a file: a batch's distance from an even mix", ["order", "total variation"], rows)


def peak_megabytes(files, shuffle, pause):
    import psutil

    process, peak, rows = psutil.Process(), 0, 0
    for batch in read(files, shuffle=shuffle):
        rows += batch.num_rows
        time.sleep(pause)
        peak = max(peak, megabytes(process))
    assert rows == ROWS * len(files) // FILES
    return peak


def memory(files):
    rows = []
    for label, shuffle, pause in [
        ("in order", False, 0),
        ("slow consumer", False, 0.004),
        ("shuffled, slow", True, 0.004),
    ]:
        peaks = []
        for times in (1, 10):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peaks.append(pool.apply(peak_megabytes, (files * times, shuffle, pause)))
        rows.append((label, *peaks, peaks[1] / peaks[0]))
    table("Peak memory, MB", ["reading", "the data", "ten times the data", "ratio"], rows)
    target("largest growth at ten times the data", max(row[-1] for row in rows), at_most=1.25)


def main():
    with shards() as files:
        reading(files)
        feeding(files)
        overhead(files)
        epoch, resume = resuming(files)
        with shards(row_group=ROWS) as unsplit:
            rows = [(f"{ROW_GROUP} rows", epoch, resume), ("a whole file", *resuming(unsplit))]
        table("Resuming at 90% of a shuffled epoch", ["row groups", "epoch, s", "first batch, s"], rows)
        target("first batch against the epoch", resume / epoch, at_most=0.1)
        mixing(files)
        memory(files)


if __name__ == "__main__":
    main()
