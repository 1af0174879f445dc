"""A mix of 200 sources on 8 virtual ranks, in one process that may open 1,024 files."""

import json
import multiprocessing
import resource
import tempfile
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import megabytes, table, target
from trainhooks import Hooks
from trainhooks.streams import mix

SOURCES, ROWS, BATCH, STEPS = 200, 1600, 512, 200  # 130 MB of text, of which a third is taken


def write(folder, kind):
    random = np.random.default_rng(0)
    for number in range(SOURCES):
        texts = pa.array(random.integers(97, 123, (ROWS, 400), np.uint8).view("S400").ravel()).cast("string")
        if kind == "parquet":
            pq.write_table(pa.table({"text": texts}), f"{folder}/{number}.parquet", row_group_size=100)
        else:
            with open(f"{folder}/{number}.jsonl", "w") as file:
                file.writelines(json.dumps({"text": text}) + "\n" for text in texts.to_pylist())


def peaks(folder, kind):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    process, samples, done = psutil.Process(), [], threading.Event()

    def watch():
        while not done.wait(0.02):
            samples.append((process.num_threads() - 1, process.num_fds(), megabytes(process)))

    threading.Thread(target=watch, daemon=True).start()
    hooks = Hooks(["huggingface"])
    streams = [
        hooks.read_dataset(f"{folder}/{at}.{kind}", shuffle=True, name=f"s{at}") for at in range(SOURCES)
    ]
    batches = mix(streams).to_torch(batch_size=BATCH, virtual_ranks=8)
    times, texts = [time.perf_counter()], set()
    with hooks.loop() as loop:
        for batch in loop.iterations(islice(batches, STEPS)):
            times.append(time.perf_counter())
            texts.update(map(hash, batch["text"]))
    done.set()
    assert len(texts) == BATCH * STEPS
    rate = BATCH * (STEPS - 1) / (times[-1] - times[1])
    return *map(max, zip(*samples, strict=True)), times[1] - times[0], rate


def main():
    rows = []
    for kind in ("parquet", "jsonl"):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            write(folder, kind)
            rows.append((kind, *pool.apply(peaks, (folder, kind))))
    header = ["files", "threads", "open files", "MB", "first batch, s", "rows a second"]
    table(f"{SOURCES} shuffled sources on 8 virtual ranks", header, rows)
    target("threads", max(row[1] for row in rows), at_most=32)
    target("MB", max(row[3] for row in rows), at_most=1000)


if __name__ == "__main__":
    main()
