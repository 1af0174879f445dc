"""How many iterations of 10 scalars a second the TensorBoard helper can keep up with."""

import os
import tempfile

from benchmarks.harness import interleave, table, target
from trainhooks import Hooks
from trainhooks.plugins.tensorboard import TensorBoard

ITERATIONS, NAMES = 100_000, [f"metric_{index}" for index in range(10)]


def helpers_rate():
    """By the helper's CPU time, its start included."""
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader

    with tempfile.TemporaryDirectory() as folder:
        before = sum(os.times()[2:4])
        with Hooks([TensorBoard(folder, job="job", deadline=300)]).loop() as loop:
            for iteration in loop.iterations(range(1, ITERATIONS + 1)):
                loop.log_metrics({name: index + 1 / iteration for index, name in enumerate(NAMES)})
        seconds = sum(os.times()[2:4]) - before
        (events,) = os.scandir(f"{folder}/job")
        assert sum(1 for _ in RawEventFileLoader(events.path).Load()) >= ITERATIONS
    return ITERATIONS / seconds


def main():
    figures = interleave({"tensorboard": helpers_rate}, rounds=3)
    table("The helper's pace", ["tracker", "iterations a second"], figures.items())
    target("iterations a second", figures["tensorboard"], at_least=24_000)


if __name__ == "__main__":
    main()
