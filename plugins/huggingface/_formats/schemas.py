"""One schema for shards whose own schemas drift."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa

from trainhooks import ConfigError


def widest(schemas: Iterable[tuple[str, pa.Schema]], columns: Sequence[str] | None = None) -> pa.Schema:
    """The schema that holds the chosen columns of all the named schemas."""
    fields: dict[str, pa.Field] = {}
    origins: dict[str, str] = {}
    names: dict[str, None] = {}
    previous = None
    for origin, schema in schemas:
        if schema == previous:
            continue
        previous = schema
        check_distinct(schema.names, origin)
        names.update(dict.fromkeys(schema.names))
        for field in schema:
            if columns is not None and field.name not in columns:
                continue
            if "arrow_pickled_object" in f"{field.type} {field.metadata}":
                raise ValueError(
                    f"Column {field.name!r} of {origin} holds pickled objects, which can run code when "
                    "read. Leave it out with columns=."
                )
            field = field.with_nullable(True)  # another shard may lack the column
            known = fields.get(field.name)
            wider = field if known is None else _wider(known, origins[field.name], field, origin)
            if known is None or wider != known:
                fields[field.name], origins[field.name] = wider, origin
    check_columns(columns, list(names))
    return pa.schema([fields[name] for name in columns or fields])


def _wider(known: pa.Field, known_origin: str, field: pa.Field, origin: str) -> pa.Field:
    pair = [known, field]
    if known.type != field.type:
        pair = [
            one.with_type(one.type.value_type) if pa.types.is_dictionary(one.type) else one for one in pair
        ]
    try:
        wider = pa.unify_schemas([pa.schema([one]) for one in pair], promote_options="permissive").field(0)
    except pa.ArrowException:
        wider = None
    # Arrow would turn text into bytes to match a binary column.
    if wider is None or (not _is_text(wider.type) and any(_is_text(one.type) for one in pair)):
        raise ValueError(
            f"Column {field.name!r} is {known.type} in {known_origin} and {field.type} in {origin}, and no "
            "type holds both. Give it one type, or leave it out with columns=."
        )
    return wider


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def conform(table: pa.Table, schema: pa.Schema, origin: str) -> pa.Table:
    """The table's columns in `schema`, with nulls for those that it lacks. No value is changed."""
    present = set(table.schema.names)
    arrays = []
    for field in schema:
        column = table[field.name] if field.name in present else pa.nulls(table.num_rows, field.type)
        try:
            arrays.append(column if column.type == field.type else column.cast(field.type))
        except pa.ArrowException as error:
            raise ValueError(
                f"Column {field.name!r} of {origin} is {column.type} and does not fit {field.type}, its type "
                f"in the stream: {error}. Give it one type, or leave it out with columns=."
            ) from error
    return pa.Table.from_arrays(arrays, schema=schema)


def check_columns(wanted: Iterable[str] | None, present: Sequence[str]) -> None:
    for name in wanted or ():
        if name not in present:
            nearest = difflib.get_close_matches(name, present, 1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Its columns are {list(present[:50])}."
            raise ConfigError(f"The data has no column {name!r}. {hint}")


def check_distinct(names: Sequence[str], origin: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{origin} has {count} columns named {name!r}. Give each its own name.")
