"""Arrow tables from the rows that Python code makes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import pyarrow as pa
from datasets import Features

from .._formats.media import with_media_bytes
from .._formats.schemas import check_columns
from .._io.files import TABLE_BYTES
from .internals import encode_column

FIRST_ROWS = 32
MOST_ROWS = 2048


def tables_from_rows(
    rows: Iterable[Mapping[str, Any]],
    features: Features | None,
    columns: Sequence[str] | None,
    tokens: Mapping[str, Any],
) -> Iterator[pa.Table]:
    """Builds whole columns: the library's own conversion makes a table for every row."""
    upcoming = iter(rows)
    count = FIRST_ROWS
    while batch := list(islice(upcoming, count)):
        present = list(dict.fromkeys(chain(features or (), chain.from_iterable(batch))))
        check_columns(columns, present)
        if not present:
            raise ValueError("The dataset's rows have no columns.")
        arrays = {}
        found = {}
        for name in columns or present:
            try:
                values = [row.get(name) for row in batch]
                arrays[name], found[name] = encode_column(values, (features or {}).get(name))
            except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
                raise ValueError(
                    f"Column {name!r} holds values that no one Arrow type fits ({error}). Make them one "
                    "type, or leave the column out with columns=."
                ) from error
        table = with_media_bytes(pa.table(arrays), found, tokens)
        yield table
        count = max(min(count * TABLE_BYTES // max(table.nbytes, 1), MOST_ROWS), 1)
