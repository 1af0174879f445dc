"""Runs a stream's transform in worker processes, keeping the order of the batches."""

import pickle
import random
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader

from .._ranks.batches import Batches
from .._state import Position, digest
from .._tables import Slice, concat
from .tensors import Converter


class _Worker:
    """A DataLoader's dataset whose "index" is the batch itself."""

    def __init__(self, convert: Converter) -> None:
        self._convert = convert

    def __getstate__(self) -> bytes:
        return bytes(cloudpickle.dumps(self._convert))

    def __setstate__(self, state: bytes) -> None:
        self._convert = pickle.loads(state)

    def __getitem__(self, job: tuple[bytes, int]) -> Any:
        packed, seed = job
        # Seeded by batch, so that augmentation is the same after a resume and with any number of workers.
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        table = pa.ipc.open_stream(packed).read_all()
        return self._convert([Slice(table, 0, table.num_rows)])


def in_workers(
    rows: Batches, convert: Converter, workers: int, seed: int, rank: int
) -> Generator[tuple[Any, Position], None, None]:
    positions: deque[Position] = deque()

    def jobs() -> Iterator[tuple[bytes, int]]:
        for slices, position in rows:
            positions.append(position)
            yield (
                _pack(concat(slices)),
                int(digest(digest(seed, rank), position.pass_index, position.batches)[:15], 16),
            )

    # The DataLoader brings shared memory and notices dead workers. It starts them before it asks for
    # the first job, so they are forked before this stream has threads. Its own generator keeps it from
    # drawing on the global one.
    loader = DataLoader(
        _Worker(convert),
        sampler=jobs(),
        batch_size=None,
        num_workers=workers,
        collate_fn=_unchanged,
        generator=torch.Generator(),
    )
    batches = iter(loader)
    try:
        for batch in batches:
            yield batch, positions.popleft()
    finally:
        # Private, but the public way, dropping the iterator, fails while a traceback refers to it.
        batches._shutdown_workers()


def _pack(table: pa.Table) -> bytes:
    # Pickling a slice would send all the buffers that it is a slice of.
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue().to_pybytes())


def _unchanged(batch: Any) -> Any:
    return batch
