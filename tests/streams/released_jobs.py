"""Small jobs whose positions were saved by release 0.1.0, in `released/`.

`python -m tests.streams.released_jobs` writes that folder again; run it only under that release.
"""

import json
from pathlib import Path

import datasets
import pyarrow.csv
import pyarrow.parquet as pq

from tests.streams.data import numbered
from tests.streams.test_order import train

FOLDER = Path(__file__).with_name("released")
SHUFFLED = {"shuffle": True, "seed": 5, "shuffle_window": 12}


def filtered():
    files = str(FOLDER / "*.parquet")
    return datasets.load_dataset("parquet", data_files=files, split="train", streaming=True).filter(bool)


# For each: the source, its options, and the ranks before and after the resume.
JOBS = {
    "parquet": (lambda: FOLDER / "*.parquet", SHUFFLED, 1, 1),
    "parquet, default window": (lambda: FOLDER / "*.parquet", {"shuffle": True, "columns": ["id"]}, 2, 2),
    "parquet, other ranks": (lambda: FOLDER / "*.parquet", SHUFFLED, 3, 2),
    "csv": (lambda: FOLDER / "*.csv", {"types": {"text": "string"}}, 1, 1),
    "jsonl": (lambda: FOLDER / "*.jsonl", SHUFFLED, 2, 2),
    "dataset": (lambda: datasets.Dataset(numbered(0, 60)).shuffle(seed=1), SHUFFLED, 1, 1),
    "filtered": (filtered, SHUFFLED, 2, 3),
    "filtered, in order": (filtered, {}, 2, 2),
}


def rest_of(name, state):
    source, options, _, ranks = JOBS[name]
    return [
        train(source(), state=state, epochs=2, rank=rank, ranks=ranks, batch_size=4, **options)[0]
        for rank in range(ranks)
    ]


if __name__ == "__main__":
    for number, table in enumerate([numbered(0, 36), numbered(36, 60)]):
        table = table.drop_columns("x")
        pq.write_table(table, FOLDER / f"{number}.parquet", row_group_size=12)
        pyarrow.csv.write_csv(table, FOLDER / f"{number}.csv")
        (FOLDER / f"{number}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    lines = []
    for name, (source, options, ranks, _) in JOBS.items():
        state = train(source(), batches=3, ranks=ranks, batch_size=4, **options)[1]
        lines.append(f"{json.dumps(name)}: {json.dumps({'state': state, 'rest': rest_of(name, state)})}")
    (FOLDER / "positions.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
