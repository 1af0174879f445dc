"""Transformed `datasets` objects into Ray Data, beside `from_huggingface`."""

import pyarrow.parquet as pq

from benchmarks.harness import target
from benchmarks.streaming import read, shards, streamed
from benchmarks.streaming_ray import compare, from_huggingface, timed, warm_ray

ROWS = 100_000  # the peer would take several minutes a round over the full data


def main():
    import datasets

    with shards(ROWS) as files, warm_ray():
        mapped = streamed(files).map(lambda row: {"length": len(row["text"])})
        ratios = compare(
            f"{ROWS:,} rows with a Python map into Ray Data",
            {
                "trainhooks": timed(lambda: read(mapped).to_ray(), ROWS),
                "from_huggingface, one block": timed(
                    lambda: from_huggingface(mapped, override_num_blocks=1), ROWS
                ),
            },
            rounds=3,
            slow=["from_huggingface, one block"],
        )
        target("against from_huggingface at its best", ratios["from_huggingface, one block"], at_least=3)

        shuffled = datasets.Dataset(pq.read_table(files)).shuffle(seed=0)
        ratios = compare(
            f"{ROWS:,} shuffled rows in memory into Ray Data",
            {
                "trainhooks": timed(lambda: read(shuffled).to_ray(), ROWS),
                "from_huggingface": timed(lambda: from_huggingface(shuffled), ROWS),
            },
            rounds=3,
            slow=["from_huggingface"],
        )
        target("against from_huggingface", ratios["from_huggingface"], at_least=20)


if __name__ == "__main__":
    main()
