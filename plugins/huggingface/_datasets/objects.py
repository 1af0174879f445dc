"""Sources made from the objects of the `datasets` library."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from trainhooks import ConfigError
from trainhooks.streams import Piece, Source, take_rows

from .._formats.media import Media
from .._formats.schemas import conform, size_of, widest
from .._io.files import TABLE_BYTES, digest, reader_threads
from .._io.urls import Opener
from .._options import Options
from .fingerprint import describe
from .internals import row_numbers
from .iterables import IterableSource
from .rows import tables_from_rows

SLICE_BYTES = 4 * TABLE_BYTES
SAMPLED_ROWS = 256


def open_object(dataset: Any, options: Options) -> Source:
    if isinstance(dataset, dict):
        options.allow(["split"], "a dataset dict")
        if options.split not in dataset:
            problem = "Choose a split" if options.split is None else f"There is no split {options.split!r}"
            raise ConfigError(f"{problem}: pass split= with one of {list(map(str, dataset))}.")
        dataset = dataset[options.split]
    else:
        options.allow([], "a dataset object")
    if isinstance(dataset, datasets.IterableDataset):
        return IterableSource(dataset, Opener(options))
    return _open_indexed(dataset, options.columns)


def _open_indexed(dataset: datasets.Dataset, columns: Sequence[str] | None) -> Source:
    shown = dataset.format
    # A copy, so that the user's later `set_format` does not reach the stream.
    dataset = dataset.with_format(
        **{name: value for name, value in shown.items() if name != "format_kwargs"}, **shown["format_kwargs"]
    )
    rows, table = len(dataset), dataset.data.table
    schema = None
    if shown["type"] != "custom":
        visible = [
            name for name in table.schema.names if shown["output_all_columns"] or name in shown["columns"]
        ]
        schema = widest([("the dataset", table.select(visible).schema)], columns)
        table = table.select(schema.names)
    row_bytes = max(size_of(table) // max(table.num_rows, 1), 1)
    # At least 64 slices, so that a shuffle has lanes to mix and Ray has tasks to spread.
    step = max(min(SLICE_BYTES // row_bytes, max(-(-rows // 64), 256)), 1)
    spans = [range(start, min(start + step, rows)) for start in range(0, rows, step)]
    identity = digest(rows, _sample(dataset))
    if schema is None:
        transformed = digest(identity, describe(shown["format_kwargs"], compiled=False))
        return Source([_Transformed(dataset, span, columns) for span in spans], transformed, code=identity)
    pieces = [_Slice(dataset, span, schema, row_bytes) for span in spans]
    return Source(pieces, identity, schema, reader_threads(remote=False))


def _sample(dataset: datasets.Dataset) -> list[str]:
    """Evenly spaced rows stand for the content: the library's fingerprint can differ between runs."""
    table, numbers = dataset.data.table, row_numbers(dataset, range(len(dataset)))
    sampled = np.linspace(0, len(dataset) - 1, min(len(dataset), SAMPLED_ROWS)).astype(np.int64)
    chosen = sampled if numbers is None else numbers[sampled]
    return [digest(table.slice(int(at), 1).to_pylist()) for at in chosen]


class _Slice(Piece):
    name = "the dataset"

    def __init__(self, dataset: datasets.Dataset, span: range, schema: pa.Schema, row_bytes: int) -> None:
        self._dataset, self._span, self._schema = dataset, span, schema
        self.rows, self.nbytes = len(span), len(span) * row_bytes

    def tables(self) -> Iterator[pa.Table]:
        table = self._dataset.data.table.select(self._schema.names)
        numbers = row_numbers(self._dataset, self._span)
        if numbers is None:
            table = table.slice(self._span.start, len(self._span)).combine_chunks()
        elif table.schema.types == self._schema.types:
            table = take_rows(table, numbers)
        else:  # view types, of which Arrow can only take slices
            table = pa.concat_tables(table.slice(at, 1) for at in numbers.tolist()).combine_chunks()
        media = Media.in_features(self._dataset.features, {})
        table = media.embed(table) if media else table
        yield conform(table, self._schema, self.name)

    def detached(self) -> Piece:
        return _Held(list(self.tables()))


class _Held(Piece):
    """Rows sent along with a task, since another machine has neither our memory nor our cache files."""

    name = "the dataset"

    def __init__(self, tables: list[pa.Table]) -> None:
        self._tables = tables
        self.rows = sum(table.num_rows for table in tables)

    def tables(self) -> Iterator[pa.Table]:
        return iter(self._tables)


class _Transformed(Piece):
    """Rows of a dataset with `set_transform`. They are asked for singly, as iterating it does."""

    name = "the dataset"

    def __init__(self, dataset: datasets.Dataset, span: range, columns: Sequence[str] | None) -> None:
        self._dataset, self._span, self._columns = dataset, span, columns
        self.rows = len(span)

    def tables(self) -> Iterator[pa.Table]:
        return tables_from_rows((self._dataset[at] for at in self._span), None, self._columns, {})
