"""Users' tables as JSON files. Unlike CSV, JSON keeps types, and no program takes its text for formulas."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from .metrics import MAX_DEPTH

MAX_CELLS = 1_000_000


def write_table(table: Any, path: Path) -> None:
    columns, rows = _split(table)
    most = MAX_CELLS // max(len(columns), 1)
    data = [[_cell(value) for value in row] for row in islice(rows, most + 1)]
    if len(data) > most:
        raise ValueError(f"a table holds at most {MAX_CELLS:,} cells: save a larger one, and use log_file")
    path.write_text(json.dumps({"columns": list(map(str, columns)), "data": data}), "utf-8")


def _split(table: Any) -> tuple[list[Any], Iterable[Iterable[Any]]]:
    if hasattr(table, "itertuples"):  # a DataFrame
        return list(table.columns), table.itertuples(index=False, name=None)
    if isinstance(table, Mapping):
        values = [one.tolist() if hasattr(one, "tolist") else one for one in table.values()]
        if all(isinstance(one, Iterable) and not isinstance(one, str) for one in values):
            values = [list(islice(one, MAX_CELLS + 1)) for one in values]
            if len(lengths := set(map(len, values))) > 1:
                raise ValueError(f"a table's columns must have one length, not {sorted(lengths)}")
            return list(table), zip(*values, strict=True)
    elif isinstance(table, Iterable):
        records = list(islice(table, MAX_CELLS + 1))
        if all(isinstance(record, Mapping) for record in records):
            columns = list(dict.fromkeys(name for record in records for name in record))
            return columns, ([record.get(name) for name in columns] for record in records)
    raise TypeError('a table is records like [{"a": 1}], columns like {"a": [1]}, or a DataFrame')


def _cell(value: Any, depth: int = 0) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, str | int):
        return value
    if depth >= MAX_DEPTH:
        raise ValueError(f"a table's cell contains itself, or is nested deeper than {MAX_DEPTH} levels")
    if isinstance(value, Mapping):
        return {str(name): _cell(item, depth + 1) for name, item in value.items()}
    return [_cell(item, depth + 1) for item in value] if isinstance(value, list | tuple) else str(value)
