"""Users' tables as JSON files. Unlike CSV, JSON keeps types, and no program takes its text for formulas."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .metrics import MAX_DEPTH

MAX_CELLS = 1_000_000
_CHARACTERS_PER_CELL = 100
_KINDS = 'a table is records like [{"a": 1}], columns like {"a": [1]}, or a DataFrame'


def write_table(table: Any, path: Path) -> None:
    columns, rows = _split(table, _Cells())
    path.write_text(json.dumps({"columns": list(map(str, columns)), "data": rows}), "utf-8")


def _split(table: Any, cells: _Cells) -> tuple[list[Any], list[Any]]:
    """The names of the columns, and the rows as plain data."""
    if hasattr(table, "itertuples"):  # a DataFrame
        _check_count(math.prod(table.shape))
        return list(table.columns), [cells.plain(row) for row in table.itertuples(index=False, name=None)]
    if isinstance(table, Mapping):
        values = [cells.column(one) for one in table.values()]
        lengths = set(map(len, values))
        if len(lengths) > 1:
            raise ValueError(f"a table's columns must have one length, not {sorted(lengths)}")
        return list(table), list(zip(*values, strict=True))
    if not isinstance(table, Iterable):
        raise TypeError(_KINDS)
    records = [cells.plain(record) for record in table]
    if not all(isinstance(record, dict) for record in records):
        raise TypeError(_KINDS)
    columns = list(dict.fromkeys(name for record in records for name in record))
    _check_count(len(columns) * len(records))
    return columns, [[record.get(name) for name in columns] for record in records]


class _Cells:
    """Counts as it converts, so that a table over the limit is refused before it fills memory."""

    def __init__(self) -> None:
        self._count = 0

    def column(self, values: Any) -> list[Any]:
        if not isinstance(values, Iterable) or isinstance(values, str):
            raise TypeError(_KINDS)
        return list(self.plain(values) if hasattr(values, "tolist") else map(self.plain, values))

    def plain(self, value: Any, depth: int = 0) -> Any:
        if hasattr(value, "tolist"):
            _check_count(self._count + math.prod(getattr(value, "shape", ())))
            value = value.tolist()
        if depth >= MAX_DEPTH:
            raise ValueError(f"a table's cell contains itself, or is nested deeper than {MAX_DEPTH} levels")
        if isinstance(value, Mapping):
            self._add(not value)
            return {str(name): self.plain(item, depth + 1) for name, item in value.items()}
        if isinstance(value, list | tuple):
            self._add(not value)
            return [self.plain(item, depth + 1) for item in value]
        if value is None or isinstance(value, int | float):
            self._add(1)
            return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
        text = str(value)
        self._add(1 + len(text) // _CHARACTERS_PER_CELL)
        return text

    def _add(self, count: int) -> None:
        self._count += count
        _check_count(self._count)


def _check_count(count: int) -> None:
    if count > MAX_CELLS:
        raise ValueError(
            f"a table holds at most {MAX_CELLS:,} cells, where each item of a list and each "
            f"{_CHARACTERS_PER_CELL} characters count as one: save a larger one, and use log_file"
        )
