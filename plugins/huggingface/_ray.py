"""Streams as Ray datasets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from trainhooks import ConfigError

from ._options import Options
from ._order import Shuffle, read_order
from ._pieces import Piece, Source, partition, total_bytes, total_rows
from ._sources import opener_for
from ._tables import rebatch

TASK_BYTES = 256 << 20  # about what is read again when a worker dies


class HuggingFaceDatasource(Datasource):  # type: ignore[misc]
    """A `datasets.Dataset` or `IterableDataset`, for `ray.data.read_datasource`.

    The rows are those that iterating the dataset gives. The read is split among tasks only where
    that is known not to change them.
    """

    def __init__(self, dataset: Any, batch_size: int = 4096) -> None:
        super().__init__()
        options = Options.parse({"batch_size": batch_size})
        self._shuffle: Shuffle | None = None
        self._batch_size = batch_size
        if isinstance(dataset, Source):
            self._source = dataset
        elif opener := opener_for(dataset, {}):
            self._source = opener(options).current()
        else:
            raise ConfigError(
                f"Expected a datasets.Dataset or IterableDataset, not {type(dataset).__name__}."
            )

    def estimate_inmemory_data_size(self) -> int | None:
        return total_bytes(self._source.pieces)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        source = self._source
        tasks: list[ReadTask] = []
        # Under a limit, reading ahead would mostly fetch rows that nobody wants.
        threads = source.threads if per_task_row_limit is None else 1
        for pieces in self._groups(max(parallelism, 1)):
            shuffle = self._shuffle and replace(self._shuffle, pass_index=len(tasks))
            read = _Read(Source(pieces, source.schema, source.identity, threads), shuffle, self._batch_size)
            metadata = BlockMetadata(
                num_rows=total_rows(pieces),
                size_bytes=total_bytes(pieces),
                input_files=tuple(dict.fromkeys(piece.name for piece in pieces)),
                exec_stats=None,
            )
            tasks.append(
                ReadTask(read, metadata, schema=source.schema, per_task_row_limit=per_task_row_limit)
            )
        return tasks

    def _groups(self, count: int) -> list[list[Piece]]:
        pieces = list(self._source.pieces)
        if self._shuffle is None:
            return partition(pieces, count) or [[]]
        # Dealt like cards, so that each task mixes rows from all over the source.
        return [pieces[first::count] for first in range(min(count, len(pieces)))] or [[]]


@dataclass
class _Read:
    source: Source
    shuffle: Shuffle | None
    batch_size: int

    __name__ = "read_huggingface"  # Ray takes this for a function, and names it when it is large

    def __call__(self) -> Iterator[pa.Table]:
        if not self.source.pieces and self.source.schema is not None:
            yield self.source.schema.empty_table()
        with closing(read_order(self.source, self.shuffle)) as chunks:
            yield from rebatch((chunk.table for chunk in chunks), self.batch_size)

    def __reduce__(self) -> tuple[Any, ...]:
        # Only now, because Ray asks for the tasks several times and sends them once.
        source = replace(self.source, pieces=[piece.detached() for piece in self.source.pieces])
        return _Read, (source, self.shuffle, self.batch_size)


def to_ray(source: Source, shuffle: Shuffle | None, batch_size: int) -> ray.data.Dataset:
    datasource = HuggingFaceDatasource(source, batch_size)
    datasource._shuffle = shuffle
    if not ray.is_initialized():
        ray.init()
    # Ray's own choice, 200 blocks or more, spends longer on scheduling than on reading.
    cores = max(int(ray.cluster_resources().get("CPU", 1)), 1)
    nbytes = total_bytes(source.pieces)
    rounds = 4 if nbytes is None else math.ceil(nbytes / TASK_BYTES / cores)
    tasks = max(min(cores * rounds, len(source.pieces)), 1)
    dataset = ray.data.read_datasource(datasource, override_num_blocks=tasks)
    # Ray passes a `limit` on to the read tasks only through another step, so add one that does nothing.
    # Without it, `take(5)` waits for each task to fill a whole block.
    if source.schema:
        return dataset.rename_columns(
            {source.schema.names[0]: source.schema.names[0]}
        )  # keeps the schema known
    return dataset.map_batches(
        _unchanged, batch_size=None, batch_format="pyarrow", udf_modifying_row_count=False
    )


def _unchanged(table: pa.Table) -> pa.Table:
    return table
