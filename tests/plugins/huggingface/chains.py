"""Random chains of `datasets` transforms. Every step keeps the column `id`."""

import datasets
import pyarrow.compute as pc
from hypothesis import strategies as st

from tests.streams.data import numbered, streamed, write_shards


def _plain(dataset):
    return dataset.with_format(None)


STREAMING = {
    "filter": lambda d: d.filter(lambda row: row["id"] % 3 != 1),
    "filter all of a shard": lambda d: d.filter(lambda row: not 10 <= row["id"] < 30),
    "filter by index": lambda d: d.filter(lambda row, index: index % 2 == 0, with_indices=True),
    "map": lambda d: d.map(lambda row: {"double": row["id"] * 2}),
    "map by index": lambda d: d.map(lambda row, index: {"index": index}, with_indices=True),
    "map by batch": lambda d: d.map(
        lambda b: {"top": [max(b["id"])] * len(b["id"])}, batched=True, batch_size=7
    ),
    "map to null at first": lambda d: d.map(lambda row: {"late": "yes" if row["id"] > 35 else None}),
    "arrow filter": lambda d: _plain(d.with_format("arrow").filter(lambda t: pc.not_equal(t["id"], 4))),
    "numpy map": lambda d: _plain(d.with_format("numpy").map(lambda row: {"next": row["id"] + 1})),
    "take": lambda d: d.take(17),
    "skip": lambda d: d.skip(5),
    "shuffle": lambda d: d.shuffle(seed=1, buffer_size=8),
    "select": lambda d: d.select_columns(["id"]),
    "repeat": lambda d: d.repeat(2),
    "reshard": lambda d: d.reshard(),
    "concatenate": lambda d: datasets.concatenate_datasets([d, d]),
    "interleave": lambda d: datasets.interleave_datasets([d, d.skip(3)]),
    "shard": lambda d: d.shard(2, 1),
    "cast": lambda d: d.cast_column("id", datasets.Value("int32")),
    "by node": lambda d: datasets.distributed.split_dataset_by_node(d, 1, 3),
}
if datasets.__version__ < "5":  # its own code fails on these, or gives no rows
    del STREAMING["arrow filter"], STREAMING["by node"], STREAMING["map to null at first"]

INDEXED = {
    **{name: STREAMING[name] for name in ("filter", "map", "map by index", "select", "concatenate", "cast")},
    "shuffle": lambda d: d.shuffle(seed=1),
    "pick": lambda d: d.select([3, 3, 0, len(d) - 1]),
    "sort": lambda d: d.sort("id", reverse=True),
    "format": lambda d: d.with_format(None, columns=["id"]),
    "transform": lambda d: d.with_transform(lambda b: {"id": b["id"], "size": [len(b["id"])] * len(b["id"])}),
}


def _generate(starts):
    for start in starts:
        yield from numbered(start, start + 15).to_pylist()


def bases(folder):
    """Datasets of about 45 rows, one for each kind of leaf."""
    import datasets.distributed

    pattern = write_shards(folder, [10, 20, 1, 14], row_group_size=6)
    for start in (0, 15, 30):
        datasets.Dataset(numbered(start, start + 15)).to_json(folder / f"{start:02}.jsonl")
    in_memory = datasets.Dataset(numbered(0, 45))
    return {
        "parquet": streamed(pattern),
        "json": datasets.load_dataset(
            "json", data_files=str(folder / "*.jsonl"), split="train", streaming=True
        ),
        "generator": datasets.IterableDataset.from_generator(_generate, gen_kwargs={"starts": [0, 15, 30]}),
        "converted": in_memory.to_iterable_dataset(3),
        "indexed": in_memory,
    }


def _recipes(kinds, steps):
    return st.tuples(
        st.sampled_from(kinds), st.lists(st.sampled_from(list(steps)), max_size=4), st.integers(0, 2)
    )


recipes = st.one_of(
    _recipes(["parquet"], STREAMING),
    _recipes(["json", "generator", "converted"], STREAMING),
    _recipes(["indexed"], INDEXED),
)


def build(made, recipe):
    kind, steps, epoch = recipe
    dataset = made[kind].with_format(None)
    for step in steps:
        dataset = (INDEXED if kind == "indexed" else STREAMING)[step](dataset)
    if kind != "indexed":
        dataset.set_epoch(epoch)
    return dataset


def iterated(dataset):
    """The rows that the library gives, with NumPy values as plain ones."""
    return [
        {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}
        for row in dataset
    ]
