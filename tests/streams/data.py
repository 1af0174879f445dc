"""Small datasets whose rows carry their own number."""

import io

import pyarrow as pa
import pyarrow.parquet as pq

from trainhooks import Hooks


def numbered(start, stop):
    ids = range(start, stop)
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "x": pa.array([[i / 64, i % 7 / 7] for i in ids], pa.list_(pa.float32())),
            "text": pa.array([f"row {i}" for i in ids], pa.string()),
        }
    )


def parquet_bytes(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def write_shards(folder, sizes, row_group_size=None):
    """Write one Parquet file for each size, and return their glob."""
    folder.mkdir(parents=True, exist_ok=True)
    start = 0
    for number, size in enumerate(sizes):
        pq.write_table(numbered(start, start + size), folder / f"{number:03}.parquet", row_group_size)
        start += size
    return str(folder / "*.parquet")


def streamed(pattern):
    import datasets

    return datasets.load_dataset("parquet", data_files=pattern, split="train", streaming=True)


def read(source, **options):
    return Hooks(["huggingface"]).read_dataset(source, **options)


def rows_of(tables):
    return [row for table in tables for row in table.to_pylist()]


def ids_of(tables):
    return [number for table in tables for number in table["id"].to_pylist()]
