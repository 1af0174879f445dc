"""Sources made from the objects of the `datasets` library."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from trainhooks.streams import Piece, Source, take_rows

from .._formats.media import with_media_bytes
from .._formats.pieces import FunctionPiece
from .._formats.schemas import conform, size_of, widest
from .._io.files import TABLE_BYTES, digest, reader_threads
from .._io.urls import Opener
from .._options import Options, choose_split
from .fingerprint import describe
from .internals import row_numbers
from .iterables import open_iterable
from .rows import tables_from_rows

SLICE_BYTES = 4 * TABLE_BYTES
SAMPLED_ROWS = 256


def open_object(dataset: Any, options: Options) -> Source:
    if isinstance(dataset, dict):
        options.allow(["split"], "a dataset dict")
        dataset = dataset[choose_split(dataset, options.split, "The dataset dict")]
    else:
        options.allow([], "a dataset object")
    if isinstance(dataset, datasets.IterableDataset):
        return open_iterable(dataset, Opener(options))
    return _open_indexed(dataset, options.columns)


def _open_indexed(dataset: datasets.Dataset, columns: Sequence[str] | None) -> Source:
    shown = dataset.format
    # A copy, so that the user's later `set_format` does not reach the stream.
    dataset = dataset.with_format(
        **{name: value for name, value in shown.items() if name != "format_kwargs"}, **shown["format_kwargs"]
    )
    rows = len(dataset)
    table = dataset.data.table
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
        pieces = [
            FunctionPiece(partial(_transformed, dataset, span, columns), rows=len(span)) for span in spans
        ]
        return Source(pieces, transformed, code=identity)
    pieces = [
        _Slice(partial(_stored, dataset, span, schema), rows=len(span), nbytes=len(span) * row_bytes)
        for span in spans
    ]
    return Source(pieces, identity, schema, reader_threads([]))


def _sample(dataset: datasets.Dataset) -> list[str]:
    """Evenly spaced rows stand for the content: the library's fingerprint can differ between runs."""
    numbers = row_numbers(dataset, range(len(dataset)))
    sampled = np.linspace(0, len(dataset) - 1, min(len(dataset), SAMPLED_ROWS)).astype(np.int64)
    chosen = sampled if numbers is None else numbers[sampled]
    return [digest(dataset.data.table.slice(int(at), 1).to_pylist()) for at in chosen]


class _Slice(FunctionPiece):
    def detached(self) -> Piece:
        """With its rows, since another machine has neither our memory nor our cache files."""
        return FunctionPiece(partial(iter, list(self.tables())), rows=self.rows)


def _stored(dataset: datasets.Dataset, span: range, schema: pa.Schema) -> Iterator[pa.Table]:
    table = dataset.data.table.select(schema.names)
    numbers = row_numbers(dataset, span)
    if numbers is None:
        table = table.slice(span.start, len(span)).combine_chunks()
    elif table.schema.types == schema.types:
        table = take_rows(table, numbers)
    else:  # view types, of which Arrow can only take slices
        table = pa.concat_tables(table.slice(at, 1) for at in numbers.tolist()).combine_chunks()
    yield conform(with_media_bytes(table, dataset.features), schema, "the dataset")


def _transformed(dataset: datasets.Dataset, span: range, columns: Sequence[str] | None) -> Iterator[pa.Table]:
    """Rows of a dataset with `set_transform`. They are asked for singly, as iterating it does."""
    return tables_from_rows((dataset[at] for at in span), None, columns, {})
