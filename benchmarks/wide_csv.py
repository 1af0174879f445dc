"""The time to the first batch of a CSV file with 2,000 columns, which includes the scan for their types."""

import tempfile
import time
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import interleave, table
from benchmarks.streaming import read

ROWS, COLUMNS = 2_000, 2_000


def write(path):
    """A third each of whole numbers, fractions and words."""
    random = np.random.default_rng(0)
    makers = (
        lambda: random.integers(0, 1000, ROWS),
        lambda: random.normal(size=ROWS).round(4),
        lambda: random.choice(["red", "green", "blue"], ROWS),
    )
    pyarrow.csv.write_csv(pa.table({f"c{at}": makers[at % 3]() for at in range(COLUMNS)}), path)


def main():
    import datasets

    def first(make):
        start = time.perf_counter()
        batches = iter(make())
        assert next(batches).shape == (32, COLUMNS)
        return time.perf_counter() - start

    def theirs():
        dataset = datasets.load_dataset("csv", data_files=path, split="train", streaming=True)
        return dataset.with_format("arrow").iter(32)

    with tempfile.TemporaryDirectory() as folder:
        write(path := f"{folder}/wide.csv")
        contenders = {"trainhooks": lambda: read(path, batch_size=32), "datasets": theirs}
        timed = {name: partial(first, make) for name, make in contenders.items()}
        figures = interleave(timed, rounds=5)
    table(f"The first batch of {ROWS:,} rows by {COLUMNS:,} columns", ["reader", "seconds"], figures.items())


if __name__ == "__main__":
    main()
