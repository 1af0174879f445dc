"""What the exact resume costs: at a resume, beside two other ways to skip, and in an unbroken epoch."""

import random
import time
import warnings

import numpy as np
import torch
from accelerate import skip_first_batches
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.harness import interleave, seconds, table, target
from trainhooks import Hooks

ROWS = 1_000_000
BATCH = 32
DONE = ROWS // BATCH * 9 // 10
EPOCH = 400  # batches


class Slow(Dataset):
    """A batch takes 2 ms of the processor to load, and draws on each generator."""

    def __len__(self):
        return EPOCH * BATCH

    def __getitems__(self, rows):
        until = time.thread_time() + 0.002
        random.random(), np.random.rand(), torch.rand(1)
        while time.thread_time() < until:
            pass
        return rows


def shuffled(kind=DataLoader):
    return kind(range(ROWS), BATCH, shuffle=True)


def time_to_the_first_batch():
    hooks = Hooks()
    with hooks.loop() as loop:
        for _ in loop.iterations(shuffled()):
            if loop.run.iteration == DONE - 1:
                break
    ours = hooks.state_dict()
    stateful = shuffled(StatefulDataLoader)
    batches = iter(stateful)
    for _ in range(DONE):
        next(batches)
    theirs = stateful.state_dict()

    def with_trainhooks():
        began = time.perf_counter()
        hooks = Hooks()
        hooks.load_state_dict(ours)
        with hooks.loop() as loop:
            for _ in loop.iterations(shuffled()):
                return time.perf_counter() - began
        raise AssertionError("no batch was left")

    def with_torchdata():
        began = time.perf_counter()
        loader = shuffled(StatefulDataLoader)
        loader.load_state_dict(theirs)
        next(iter(loader))
        return time.perf_counter() - began

    def with_accelerate():
        began = time.perf_counter()
        batches = iter(skip_first_batches(shuffled(), DONE))
        next(batches)
        return time.perf_counter() - began

    contenders = {
        "trainhooks": with_trainhooks,
        "StatefulDataLoader": with_torchdata,
        "skip_first_batches": with_accelerate,
    }
    found = interleave(contenders, 15)
    table(
        "The first batch after 90% of a million rows, in ms",
        list(found),
        [[1e3 * one for one in found.values()]],
    )
    target("trainhooks over the faster one", found.pop("trainhooks") / min(found.values()), at_most=1)


def cost_of_an_epoch(workers):
    loader = DataLoader(Slow(), BATCH, shuffle=True, num_workers=workers)

    def with_trainhooks():
        with Hooks().loop() as loop:
            for _ in loop.iterations(loader):
                pass

    found = interleave(
        {"with": lambda: seconds(with_trainhooks), "without": lambda: seconds(lambda: list(loader))}, 11
    )
    target(
        f"An epoch with {workers} workers, over one without trainhooks",
        found["with"] / found["without"],
        at_most=1.05,
    )


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    time_to_the_first_batch()
    for workers in (0, 1, 2):
        cost_of_an_epoch(workers)


if __name__ == "__main__":
    main()
