"""What reading files costs: image folders, zips, small Parquet files and flat token files."""

import os
import tempfile
import time
import zipfile
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import interleave, table, target
from tests.support.hub_standin import HubStandIn
from trainhooks import Hooks
from trainhooks.streams import mix

IMAGES, CLASSES, BATCH = 50_000, 100, 32
LENGTH, EOS = 2048, 50256


def cpu_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def first_batch(source, state=None, **options):
    """From a new `Hooks`. Returns the state after that batch."""
    hooks = Hooks(["huggingface"])
    stream = hooks.read_dataset(source, batch_size=BATCH, **options)
    if state:
        hooks.load_state_dict(state)
    with hooks.loop() as loop:
        assert next(loop.iterations(stream)).shape == (BATCH, 2)
        return hooks.state_dict()


def state_after(steps, source, **options):
    hooks = Hooks(["huggingface"])
    with hooks.loop() as loop:
        batches = loop.iterations(hooks.read_dataset(source, batch_size=BATCH, **options))
        assert len(list(islice(batches, steps))) == steps
        return hooks.state_dict()


def image_folder(folder, image_bytes):
    for number in range(IMAGES):
        path = Path(folder, f"train/n{number % CLASSES:08}/image_{number:06}.jpg")
        if number < CLASSES:
            path.parent.mkdir(parents=True)
            path.write_bytes(os.urandom(image_bytes))
        else:  # to spare the disk
            path.hardlink_to(path.with_stem(f"image_{number % CLASSES:06}"))

    def sizes(folder):
        with os.scandir(folder) as entries:
            return [
                size for one in entries for size in (sizes(one) if one.is_dir() else [one.stat().st_size])
            ]

    work = {"a bare listing with sizes": partial(sizes, folder)}
    for name, shuffle in (("in order", False), ("shuffled", True)):
        options = {"split": "train", "shuffle": shuffle}
        work[f"first batch, {name}"] = partial(first_batch, folder, **options)
        work[f"resume, {name}"] = partial(first_batch, folder, state_after(100, folder, **options), **options)
    figures = interleave({name: partial(cpu_seconds, one) for name, one in work.items()}, rounds=5)
    table(f"{IMAGES:,} images of {image_bytes // 1000} kB", ["work", "CPU, s"], figures.items())
    bare, *ours = figures.values()
    target("the slowest against the listing", max(ours) / bare, at_most=5)


def zips(folder, counts=(2_000, 8_000)):
    def read_all(count):
        stream = Hooks(["huggingface"]).read_dataset(f"zip://train::{folder}/{count}.zip")
        assert sum(map(len, stream)) == count

    for count in counts:
        with zipfile.ZipFile(f"{folder}/{count}.zip", "w") as archive:
            for number in range(count):
                archive.writestr(f"train/{number % 10}/{number}.jpg", os.urandom(2000))
    figures = interleave(
        {count: partial(cpu_seconds, partial(read_all, count)) for count in counts}, rounds=3
    )
    each = {count: 1e6 * seconds / count for count, seconds in figures.items()}
    table("A pass over a zip", ["images", "CPU for each, µs"], each.items())
    target("the large zip against the small, for each image", each[counts[1]] / each[counts[0]], at_most=1.5)


def small_parquet_files(folder, count=50):
    import huggingface_hub

    huggingface_hub.constants.HF_ASSETS_CACHE = folder
    files = {}
    for number in range(count):
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"x": np.random.default_rng(number).random(14_500)}), sink)
        files[f"{number}.parquet"] = sink.getvalue().to_pybytes()
    with HubStandIn({"org/small": files}) as hub:
        urls = [f"{hub.url}/datasets/org/small/resolve/main/{name}" for name in files]
        assert sum(map(len, Hooks(["huggingface"]).read_dataset(urls, shuffle=True))) == count * 14_500
        stored = sum(map(len, files.values()))
        claim = f"bytes fetched from Parquet files of {stored // count // 1000} kB, against their size"
        target(claim, hub.sent.total() / stored, at_most=1.05)


def token_files(folder, steps=1000):
    """Two shuffled sources, mixed 70:30. The clock starts before `read_dataset`."""
    random = np.random.default_rng(0)
    for number in range(8):
        ends = np.cumsum(random.lognormal(6.2, 0.9, 4096).astype(int) + 1)
        ids = (random.zipf(1.2, ends[-1]) % EOS).astype(np.uint16)
        documents = pa.ListArray.from_arrays(np.append(0, ends), ids.astype(np.int32))
        pq.write_table(pa.table({"input_ids": documents}), f"{folder}/{number % 2}-{number}.parquet", 256)
        np.insert(ids, ends, EOS).tofile(f"{folder}/{number % 2}-{number}.bin")

    def rate(suffix, eos, **options):
        start = time.perf_counter()
        hooks = Hooks(["huggingface"])
        sources = [
            hooks.read_dataset(f"{folder}/{name}-*{suffix}", shuffle=True, name=name, **options)
            for name in "01"
        ]
        packed = mix(sources, [0.7, 0.3]).pack(length=LENGTH, column="input_ids", eos=eos)
        shapes = [batch["input_ids"].shape for batch in islice(packed.to_torch(batch_size=8), steps)]
        assert shapes == [(8, LENGTH)] * steps
        return steps * 8 * LENGTH / (time.perf_counter() - start) / 1e6

    flat = {"format": "tokens", "dtype": "uint16"}
    contenders = {
        "Parquet": partial(rate, ".parquet", EOS),
        ".bin, by document": partial(rate, ".bin", EOS, **flat),
        ".bin, with eos=False": partial(rate, ".bin", False, **flat),
    }
    figures = interleave(contenders, rounds=5)
    table(f"From ids to batches of 8 x {LENGTH}", ["files", "million tokens a second"], figures.items())
    target(".bin against Parquet", figures[".bin, by document"] / figures["Parquet"], at_least=1)


def main():
    folders = [partial(image_folder, image_bytes=size) for size in (1_000, 100_000)]
    for measure in (*folders, zips, small_parquet_files, token_files):
        with tempfile.TemporaryDirectory() as folder:
            measure(folder)


if __name__ == "__main__":
    main()
