"""Two shuffled sources, mixed 70:30 and packed, beside Grain and `datasets`; ranks, resumes, memory."""

import contextlib
import json
import multiprocessing
import statistics
import sysconfig
import tempfile
import time
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from benchmarks.harness import interleave, megabytes, table, target
from tests.support.gpt2 import gpt2_folder
from trainhooks import Hooks, hookimpl
from trainhooks.streams import Piece, Source, SourcePlugin, StreamOptions, mix

NAMES, WEIGHTS, BATCH, LENGTH, EOS = ("web", "code"), [0.7, 0.3], 8, 2048, 50256
FILES, ROW_GROUP = 64, 256
WARM_UP = 100  # batches; each rate is given with them and without them


def gpt2():
    return Tokenizer.from_file(str(gpt2_folder() / "tokenizer.json"))


def encode(tokenizer, texts):
    return [one.ids for one in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def documents(count):
    """Stretches of Python's own source, about 2.5 kB long."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text, random = "".join(path.read_text("utf-8") for path in modules), np.random.default_rng(0)
    starts, sizes = random.integers(len(text) - 50_000, size=count), random.lognormal(7.4, 0.9, count)
    return [text[start : start + int(size) + 1] for start, size in zip(starts, sizes, strict=True)]


@contextlib.contextmanager
def corpus():
    """For each source, Parquet files of texts and of their ids. Yields the folder."""
    texts = documents(2 * FILES * ROW_GROUP)
    ids = pa.array(encode(gpt2(), texts), pa.list_(pa.int32()))
    with tempfile.TemporaryDirectory() as folder:
        for column, values in (("text", pa.array(texts)), ("ids", ids)):
            for at in range(2 * FILES):
                part = pa.table({column: values.slice(at * ROW_GROUP, ROW_GROUP)})
                pq.write_table(part, f"{folder}/{column}-{NAMES[at % 2]}-{at:03}.parquet")
        yield folder


def files(folder, column, name):
    return sorted(map(str, Path(folder).glob(f"{column}-{name}-*")))


def in_memory(folder, column, name):
    import datasets

    return datasets.Dataset(pq.read_table(files(folder, column, name)))


def packed(hooks, folder, column, tokenizer, source=files):
    streams = [hooks.read_dataset(source(folder, column, name), shuffle=True, name=name) for name in NAMES]
    return mix(streams, WEIGHTS).pack(tokenizer, length=LENGTH, column=column, eos=EOS)


def with_datasets(folder, column, tokenizer):
    import datasets
    import torch

    def pack(batch):
        lists = encode(tokenizer, batch[column]) if tokenizer else batch[column]
        ids = np.fromiter(chain.from_iterable((*one, EOS) for one in lists), np.int64)
        return {"input_ids": ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH)}

    datasets.disable_progress_bars()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    sources = [
        datasets.load_dataset(
            "parquet", data_files=files(folder, column, name), split="train", streaming=True
        )
        .shuffle(seed=0, buffer_size=1000)
        .repeat(None)
        for name in NAMES
    ]
    mixed = datasets.interleave_datasets(sources, WEIGHTS, seed=0)
    rows = mixed.map(pack, batched=True, batch_size=512, remove_columns=[column])
    return lambda: ({"input_ids": torch.from_numpy(np.stack(one["input_ids"]))} for one in rows.iter(BATCH))


def with_grain(folder, column, tokenizer):
    """From memory, which is its best: it needs random access."""
    import grain
    import torch

    def tokens(document):
        ids = encode(tokenizer, [document])[0] if tokenizer else document
        return {"input_ids": np.append(ids, EOS)}

    held = [pq.read_table(files(folder, column, name))[column].to_numpy() for name in NAMES]
    sources = [grain.MapDataset.source(list(one)).shuffle(seed=0).repeat() for one in held]
    # Threads help only where the tokenizer lets go of the interpreter.
    reading = grain.ReadOptions(*((2, 64) if tokenizer else (0, 0)))
    mixed = grain.MapDataset.mix(sources, WEIGHTS).map(tokens).to_iter_dataset(reading)
    rows = grain.experimental.ConcatThenSplitIterDataset(mixed, length_struct={"input_ids": LENGTH})
    return lambda: ({name: torch.from_numpy(part) for name, part in one.items()} for one in rows.batch(BATCH))


def speed(folder, column, steps):
    tokenizer = gpt2() if column == "text" else None
    later = {}

    def timed(batches):
        def measure():
            start = time.perf_counter()
            upcoming = iter(batches())
            assert len(list(islice(upcoming, WARM_UP))) == WARM_UP
            warm = time.perf_counter()
            shapes = [batch["input_ids"].shape for batch in islice(upcoming, steps - WARM_UP)]
            end = time.perf_counter()
            assert shapes == [(BATCH, LENGTH)] * (steps - WARM_UP)
            later.setdefault(measure, []).append(len(shapes) * BATCH * LENGTH / (end - warm) / 1e6)
            return steps * BATCH * LENGTH / (end - start) / 1e6

        return measure

    def bare():
        start, tokens, upcoming = time.perf_counter(), 0, iter(texts)
        while tokens < steps * BATCH * LENGTH:
            tokens += sum(map(len, encode(tokenizer, list(islice(upcoming, 512)))))
        return tokens / (time.perf_counter() - start) / 1e6

    def ours(source):
        batches = packed(Hooks(["huggingface"]), folder, column, tokenizer, source).to_torch(batch_size=BATCH)
        return timed(lambda: batches)

    contenders = {
        "trainhooks": ours(files),
        "datasets": timed(with_datasets(folder, column, tokenizer)),
        "Grain": timed(with_grain(folder, column, tokenizer)),
    }
    if tokenizer:
        texts = pq.read_table(files(folder, "text", "web"))["text"].to_pylist()
        contenders["the tokenizer alone"] = bare
    else:
        contenders["trainhooks, from memory"] = ours(in_memory)
    figures = interleave(contenders, rounds=3)
    table(
        f"From {column} to batches of {BATCH} x {LENGTH}",
        ["feed", "million tokens a second, from the first call", f"after {WARM_UP} batches"],
        [
            (name, rate, statistics.median(later.get(contenders[name], [rate])))
            for name, rate in figures.items()
        ],
    )
    return figures


class Metered(Piece):
    """A file that, like large JSON Lines, does not tell its rows."""

    def __init__(self, path, read):
        self.name, self.read, self.nbytes = path, read, Path(path).stat().st_size

    def tables(self):
        whole = pq.read_table(self.name)
        self.read.append(whole.num_rows)
        yield whole


class MeteredFiles(SourcePlugin):
    def __init__(self):
        super().__init__()
        self.read = []

    @hookimpl
    def read_dataset(self, source, options):
        pieces = [Metered(path, self.read) for path in source]
        return self.stream(Source(pieces, "files"), StreamOptions.parse(options))


def one_of_eight(folder, steps=400):
    def counting(texts):
        tokenised.append(len(texts))
        return encode(tokenizer, texts)

    tokenizer, tokenised, plugin = gpt2(), [], MeteredFiles()
    stream = packed(Hooks([plugin]), folder, "text", counting)
    batches = islice(stream.to_torch(batch_size=BATCH, rank=3, world_size=8), steps)
    consumed = 8 * sum(int((batch["labels"] == -100).sum()) for batch in batches)
    target("documents that one rank of 8 reads, of all consumed", sum(plugin.read) / consumed, at_most=0.2)
    target("documents that it tokenises, of all consumed", sum(tokenised) / consumed, at_most=0.2)


def train(folder, column, steps, state=None, **options):
    """Yields the hooks and the batch of each step."""
    hooks = Hooks(["huggingface"])
    batches = packed(hooks, folder, column, gpt2() if column == "text" else None).to_torch(**options)
    if state:
        hooks.load_state_dict(state)
    with hooks.loop() as loop:
        for batch in loop.iterations(islice(batches, steps)):
            yield hooks, batch


def resuming(folder, stops=(10, 100, 1000)):
    saved = {}
    for step, (hooks, batch) in enumerate(train(folder, "text", stops[-1] + 1, batch_size=BATCH), 1):
        if step in stops:
            saved[step] = [hooks.state_dict()]
        elif step - 1 in stops:
            saved[step - 1].append(batch["input_ids"])

    def first_batch(state, expected):
        start = time.perf_counter()
        with contextlib.closing(train(folder, "text", 1, state, batch_size=BATCH)) as steps:
            assert next(steps)[1]["input_ids"].equal(expected)
            return time.perf_counter() - start

    figures = interleave({stop: lambda stop=stop: first_batch(*saved[stop]) for stop in stops}, rounds=5)
    table(
        "From a new `Hooks` and tokenizer to the first batch",
        ["saved after step", "seconds"],
        figures.items(),
    )
    target("the last against the first", figures[stops[-1]] / figures[stops[0]], at_most=1.5)


def hosting_all(folder):
    import psutil

    process, peak, size = psutil.Process(), 0, 0
    for hooks, _ in train(folder, "text", 40, batch_size=64, virtual_ranks=64):
        peak, size = max(peak, megabytes(process)), max(size, len(json.dumps(hooks.state_dict())))
    return peak, size / 1e3


def at_64_virtual_ranks():
    """Over so much data that every virtual rank's windows and tables are full."""
    texts = documents(4000)
    writers = {
        "parquet": lambda path: pq.write_table(pa.table({"text": texts}), path),
        "jsonl": lambda path: path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts)),
    }
    for kind, write in writers.items():
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            write(first := Path(folder, f"first.{kind}"))
            for at in range(4 * FILES):
                Path(folder, f"text-{NAMES[at % 2]}-{at:03}.{kind}").hardlink_to(first)
            peak, size = pool.apply(hosting_all, (folder,))
        target(f"MB of a process with 64 virtual ranks, from {kind}", peak, at_most=1500)
        target(f"kB of its state, from {kind}", size, at_most=64)


def main():
    with corpus() as folder:
        rates = speed(folder, "text", steps=400)
        for peer, least in (("the tokenizer alone", 0.85), ("datasets", 1), ("Grain", 1)):
            target(f"against {peer}", rates["trainhooks"] / rates[peer], at_least=least)
        rates = speed(folder, "ids", steps=2000)
        target(
            "against Grain, both from memory", rates["trainhooks, from memory"] / rates["Grain"], at_least=3
        )
        target("against Grain, but ours from Parquet", rates["trainhooks"] / rates["Grain"], at_least=3)
        one_of_eight(folder)
        resuming(folder)
    at_64_virtual_ranks()


if __name__ == "__main__":
    main()
