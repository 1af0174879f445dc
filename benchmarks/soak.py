"""Eleven built-in plugins on: a million iterations in one run, then a hundred runs in one process."""

import contextlib
import logging
import tempfile
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import megabytes, table, target
from trainhooks import Hooks
from trainhooks.plugins.comet import Comet
from trainhooks.plugins.early_stop import EarlyStop
from trainhooks.plugins.gc import GarbageCollector
from trainhooks.plugins.journal import Journal
from trainhooks.plugins.mlflow import MLflow
from trainhooks.plugins.tensorboard import TensorBoard
from trainhooks.plugins.time_limit import TimeLimit

COLUMNS = ["memory, MB", "helpers' memory, MB", "threads", "children", "open files"]


def all_plugins(**options):
    plugins = [
        Comet(save_dir="comet"),
        TensorBoard(),
        MLflow(),
        Journal("journals"),
        GarbageCollector(),
        EarlyStop(),
        TimeLimit(86_400, signals=["SIGUSR1"]),
    ]
    return Hooks([*plugins, "huggingface", "log", "nan-guard", "monitor"], strict=True, **options)


def usage():
    process = psutil.Process()
    children = process.children(recursive=True)
    helpers = sum(map(megabytes, children))
    return megabytes(process), helpers, process.num_threads(), len(children), process.num_fds()


def train(hooks, batches, epochs, after_epoch=lambda epoch: None):
    with hooks.loop() as loop:
        for epoch in loop.epochs(epochs):
            for batch in loop.iterations(batches):
                loop.log_metrics({"loss": batch["x"][0]})
            loop.log_metrics({"loss": 1 / epoch}, "val")
            hooks.state_dict()
            after_epoch(epoch)
    return loop.run.iteration


def report(title, unit, samples):
    table(title, [unit, *COLUMNS], [(moment, *found) for moment, found in samples.items()])
    first, *_, last = samples.values()
    target("memory, last over first", last[0] / first[0], at_most=1.05)
    target(
        "more threads, children or files",
        max(b - a for a, b in zip(first[2:], last[2:], strict=True)),
        at_most=0,
    )


def one_long_run():
    pq.write_table(pa.table({"x": np.arange(20_000.0)}), "long.parquet")
    hooks, samples = all_plugins(log_every=10), {}
    batches = hooks.read_dataset("long.parquet", batch_size=2, shuffle=True).to_torch()

    def sample(epoch):
        if epoch in (20, 50, 100):
            time.sleep(0.5)  # a reader's threads take a moment to go
            samples[epoch * 10_000] = usage()

    assert train(hooks, batches, 100, sample) == 1_000_000
    report("A million iterations, with log_every=10", "iteration", samples)


def many_runs():
    pq.write_table(pa.table({"x": np.arange(40.0)}), "short.parquet")
    hooks, samples = all_plugins(), {}
    for run in range(1, 101):
        assert train(hooks, hooks.read_dataset("short.parquet", batch_size=4).to_torch(), 2) == 20
        if run in (10, 50, 100):
            samples[run] = usage()
    report("A hundred runs, measured between them", "run", samples)


def main():
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        one_long_run()
        many_runs()


if __name__ == "__main__":
    main()
