"""Flat files of token ids, such as nanoGPT, Megatron and OLMo train on."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from trainhooks import ConfigError
from trainhooks.streams import Source

from .._io.files import EDGE_BYTES, File, digest, look_at, reader_threads
from .._io.names import format_of
from .._options import Options
from .pieces import FunctionPiece
from .schemas import widest

# Saved positions refer to these three.
TABLE_TOKENS = 1 << 18
MOST_PIECES = 1 << 16  # past it, a piece has several tables
UNPACKED_ROW_TOKENS = 2048

MAX_DOCUMENT_TOKENS = 1 << 24
ID_LIMIT = 1 << 24  # far above any vocabulary, and far below most ids that are read with too wide a type

Ids = np.ndarray[Any, Any]

_SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32())})
_LLM_C_MARKS = tuple(mark.to_bytes(4, "little") for mark in (20240520, 20240801))  # of a header of 1 kB


class _Tokens(NamedTuple):
    """The ids in one file."""

    file: File
    dtype: np.dtype[Any]
    offset: int  # in bytes
    length: int
    fingerprint: str

    def read(self, start: int, stop: int) -> Ids:
        width = self.dtype.itemsize
        ids = np.frombuffer(
            self.file.fetch(self.offset + start * width, self.offset + stop * width), self.dtype
        )
        # Ids of 32 bits that are read as 16 alternate with their upper halves.
        are_halves = width == 2 and len(ids) >= 1024 and ids[1::2].max() < 4 and ids.max() > 255
        if are_halves or ids.min(initial=0) < 0 or ids.max(initial=0) >= ID_LIMIT:
            raise ValueError(
                f"{self.file.name}, read as {self.dtype}, gives ids that no vocabulary would: {ids[:6]}. "
                "Pass the dtype= that it was written with."
            )
        return ids

    def tables(self, starts: range, length: int, eos: int | None) -> Iterator[pa.Table]:
        """From each start to the next: the documents, or without an `eos` rows of `length`."""
        for start in starts:
            if eos is None:
                ids = self.read(start, start + starts.step)
                begins = np.arange(0, len(ids), length)
            else:
                ids, begins = self.documents(start, start + starts.step, eos)
            yield pa.table(
                [pa.ListArray.from_arrays(np.append(begins, len(ids)), ids.astype(np.int32))], _SCHEMA
            )

    def documents(self, start: int, stop: int, eos: int) -> tuple[Ids, Ids]:
        """The ids of those that begin in this stretch, without their `eos`, and where each begins."""
        first = max(start - 1, 0)  # the token before tells whether one begins at the start
        ids = self.read(first, stop + 4096)
        while eos not in ids[stop - 1 - first :] and first + len(ids) < self.length:
            if len(ids) > stop - first + MAX_DOCUMENT_TOKENS:
                raise ValueError(
                    f"{self.file.name} has no id {eos} in {MAX_DOCUMENT_TOKENS:,} tokens on end. Give pack() "
                    "the id that ends its documents as eos=, or eos=False if there is none."
                )
            ids = np.append(ids, self.read(first + len(ids), first + 2 * len(ids)))
        # Where each document begins, and where the last one ends.
        bounds = np.union1d(np.flatnonzero(ids == eos) + 1, [0, len(ids)] if start == 0 else [len(ids)])
        bounds = bounds[: bounds.searchsorted(min(stop, self.length) - first) + 1]
        own = ids[bounds[0] : bounds[-1]]
        return own[own != eos], bounds[:-1] - bounds[0] - np.arange(len(bounds) - 1)


@dataclass(eq=False)
class _TokenSource(Source):
    files: Sequence[_Tokens] = ()

    def for_packing(self, length: int, eos: int | None) -> Source:
        """Cut where `pack` would: at the ends of documents, or else at those of its rows."""
        per_table = TABLE_TOKENS if eos is not None else max(TABLE_TOKENS // length, 1) * length
        per_piece = per_table * (sum(file.length for file in self.files) // (per_table * MOST_PIECES) + 1)
        pieces = []
        for tokens in self.files:
            for start in range(0, tokens.length, per_piece):
                count = min(per_piece, tokens.length - start)
                read = partial(tokens.tables, range(start, start + count, per_table), length, eos)
                rows = -(-count // length) if eos is None else None
                pieces.append(FunctionPiece(read, tokens.file.name, rows, 4 * count))
        return replace(self, pieces=pieces)


def open_tokens(files: Sequence[File], options: Options) -> Source:
    threads = reader_threads(files)
    found = look_at(files, partial(_inspect, dtype=options.dtype), threads)
    schema = widest([("the token files", _SCHEMA)], options.columns)
    identity = digest([(tokens.fingerprint, tokens.dtype.str) for tokens in found])
    return _TokenSource([], identity, schema, threads, files=found).for_packing(UNPACKED_ROW_TOKENS, None)


def _inspect(file: File, dtype: Any) -> _Tokens:
    """A file's first bytes decide, since OLMo's `.npy` files have no header."""
    if file.format != "tokens" and format_of(file.name.rpartition(".")[0]) == "tokens":
        raise ValueError(f"{file.name} is compressed or belongs to another file. Token files must be plain.")
    tail = file.tail()
    head = io.BytesIO(file.for_scanning().fetch(0, EDGE_BYTES))
    file.refuse_pointer(tail)
    shape = None
    if head.getvalue().startswith(npy.MAGIC_PREFIX):
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
        )
        shape, _, stored = read_header(head)
        if len(shape) != 1 or stored.kind not in "iu":
            raise ValueError(f"{file.name} holds {stored} in the shape {shape}, not a flat array of ids.")
        if dtype is not None and stored != dtype:
            raise ConfigError(f"{file.name} holds {stored}, not {np.dtype(dtype)}. Leave dtype= out.")
        dtype = stored
    elif dtype is None:
        raise ConfigError(f"{file.name} does not tell the type of its ids. Pass dtype=, such as 'uint16'.")
    elif head.getvalue().startswith(_LLM_C_MARKS):
        shape = (int.from_bytes(head.read(1024)[8:12], "little"),)
    dtype = np.dtype(dtype)
    length, spare = divmod(file.size - head.tell(), dtype.itemsize)
    if spare or shape not in (None, (length,)):
        raise ValueError(
            f"{file.name} has {file.size - head.tell()} bytes of ids, which does not fit "
            f"{shape[0] if shape else 'any number of'} ids of dtype {dtype}. It is of another type, or cut "
            "short."
        )
    tokens = _Tokens(
        file.for_scanning(), dtype, head.tell(), length, digest(file.size, head.getvalue(), tail)
    )
    tokens.read(0, 4096)  # a wrong type shows now, not in the first step
    return tokens._replace(file=file)
