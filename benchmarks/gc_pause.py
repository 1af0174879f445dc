"""200 collections in an Ignite loop that makes garbage, beside MONAI's handler.

Peak memory belongs to a process, so each contender is a fork of one parent. They take turns, 20
collections at a time.
"""

import gc
import logging
import multiprocessing
import resource
import statistics
import time
import weakref

import torch
from ignite.engine import Engine, Events
from monai.handlers import GarbageCollector as MonaiCollector

from benchmarks.harness import table, target
from trainhooks import Hooks
from trainhooks.adapters.ignite import IgniteAdapter
from trainhooks.plugins.gc import GarbageCollector

COLLECTIONS, TURN = 200, 20


class Batch:
    """A cycle that holds 4 MB, as a batch with a traceback or a graph may."""

    def __init__(self):
        self.me, self.tensor = self, torch.ones(1 << 20)


def attach_monai(engine):
    MonaiCollector("iteration").attach(engine)


def attach_one_pass(engine):
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: gc.collect())


def attach_ours(engine):
    IgniteAdapter(Hooks([GarbageCollector("iteration")])).attach(engine)


CONTENDERS = {"MONAI": attach_monai, "one gc.collect()": attach_one_pass, "trainhooks": attach_ours}


def contend(attach, pipe):
    """Everything outside the steps counts as pause, so ours includes its freeze and its sweeps."""
    torch.set_num_threads(1)
    pauses, watched, kept = [], [], []

    def step(engine, index):
        nonlocal left_step
        pauses.append(time.perf_counter() - left_step)
        if index and index % TURN == 0:
            pipe.send(None)
            pipe.recv()
        kept[:] = [Batch()]  # alive at this collection, garbage at the next
        watched.append(weakref.ref(kept[0]))
        assert sum(reference() is not None for reference in watched) <= 3
        left_step = time.perf_counter()

    engine = Engine(step)
    attach(engine)
    pipe.recv()
    left_step = time.perf_counter()
    engine.run(range(COLLECTIONS))
    pauses.append(time.perf_counter() - left_step)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    pipe.send((statistics.median(pauses) * 1e3, sum(pauses), peak))


def compare(title):
    context, pipes, processes = multiprocessing.get_context("fork"), {}, []
    for name, attach in CONTENDERS.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=contend, args=(attach, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    found = {}
    for _ in range(COLLECTIONS // TURN):
        for name, pipe in pipes.items():
            pipe.send(None)
            found[name] = pipe.recv()
    for process in processes:
        process.join()
    table(
        title, ["", "median pause, ms", "all pauses, s", "peak memory, MB"], [(n, *found[n]) for n in found]
    )
    monai, ours = found["MONAI"], found["trainhooks"]
    target("median pause, MONAI over ours", monai[0] / ours[0], at_least=100)
    target("all pauses, MONAI over ours", monai[1] / ours[1], at_least=20)
    target("peak memory, ours over MONAI", ours[2] / monai[2], at_most=1.1)


def main():
    # Both write their log lines, to a handler that drops them.
    logging.basicConfig(level=logging.DEBUG, handlers=[logging.NullHandler()])
    logging.getLogger("ignite").setLevel(logging.WARNING)
    compare("200 collections with torch and MONAI imported")
    ballast = [[] for _ in range(3_000_000)]
    compare(f"The same with {len(ballast):,} more objects")


if __name__ == "__main__":
    main()
