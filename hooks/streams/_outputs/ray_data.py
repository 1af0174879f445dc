"""Streams as Ray datasets."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from trainhooks.support import Count, checked

from .._pieces import Piece, Source, partition, total_bytes, total_rows
from .._steps.source import SourceRows
from .._steps.step import Cursor
from .._tables import concat

TASK_BYTES = 256 << 20  # about what is read again when a worker dies


class StreamDatasource(Datasource):  # type: ignore[misc]
    """A source's rows, for `ray.data.read_datasource`."""

    @checked
    def __init__(self, source: Source, batch_size: Count = 4096) -> None:
        super().__init__()
        self._step = SourceRows(source)
        self._batch_size = batch_size

    def estimate_inmemory_data_size(self) -> int | None:
        return total_bytes(self._step.source.pieces)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ReadTask]:
        source = self._step.source
        tasks: list[ReadTask] = []
        # Under a limit, reading ahead would mostly fetch rows that nobody wants.
        threads = source.threads if per_task_row_limit is None else 1
        for pieces in self._groups(max(parallelism, 1)):
            part = replace(self._step, source=Source(pieces, source.identity, source.schema, threads))
            read = _Read(part, len(tasks), self._batch_size)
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
        pieces = list(self._step.source.pieces)
        if self._step.shuffle is None:
            return partition(pieces, count) or [[]]
        # Dealt like cards, so that each task mixes rows from all over the source.
        return [pieces[first::count] for first in range(min(count, len(pieces)))] or [[]]


@dataclass
class _Read:
    step: SourceRows
    pass_index: int  # the task's number, so that each shuffles in its own way
    batch_size: int

    __name__ = "read_stream"  # Ray takes this for a function, and names it when it is large

    def __call__(self) -> Iterator[pa.Table]:
        source = self.step.source
        if not source.pieces and source.schema is not None:
            yield source.schema.empty_table()
        with closing(Cursor(self.step.read(self.pass_index))) as cursor:
            while cursor.ready():
                yield concat(cursor.take(self.batch_size))

    def __reduce__(self) -> tuple[Any, ...]:
        # Only now, because Ray asks for the tasks several times and sends them once.
        source = replace(self.step.source, pieces=[piece.detached() for piece in self.step.source.pieces])
        return _Read, (replace(self.step, source=source), self.pass_index, self.batch_size)


def to_ray(step: SourceRows, batch_size: int) -> ray.data.Dataset:
    source = step.source
    datasource = StreamDatasource(source, batch_size)
    datasource._step = step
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
        first = source.schema.names[0]
        return dataset.rename_columns({first: first})  # keeps the schema known
    return dataset.map_batches(
        _unchanged, batch_size=None, batch_format="pyarrow", udf_modifying_row_count=False
    )


def _unchanged(table: pa.Table) -> pa.Table:
    return table
