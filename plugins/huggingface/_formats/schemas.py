"""One schema for shards whose own schemas drift."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import pyarrow as pa

from trainhooks import ConfigError
from trainhooks.support import suggest

_VIEWS = {"string_view": pa.string(), "binary_view": pa.binary()}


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
            # Another shard may lack the column, and Arrow cannot reorder the rows of its view types.
            field = field.with_nullable(True).with_type(
                with_leaves(field.type, lambda kind: _VIEWS.get(str(kind), kind))
            )
            known = fields.get(field.name)
            wider = field if known is None else _wider(known, origins[field.name], field, origin)
            if known is None or wider != known:
                fields[field.name] = wider
                origins[field.name] = origin
    check_columns(columns, list(names))
    return pa.schema([fields[name] for name in columns or fields])


def with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """The type with `change` applied to all that its lists, maps and structs hold."""

    def changed(field: pa.Field) -> pa.Field:
        return field.with_type(with_leaves(field.type, change))

    if pa.types.is_struct(kind):
        return pa.struct(map(changed, kind))
    if pa.types.is_map(kind):
        return pa.map_(changed(kind.key_field), changed(kind.item_field), kind.keys_sorted)
    if pa.types.is_large_list(kind):
        return pa.large_list(changed(kind.value_field))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(changed(kind.value_field), getattr(kind, "list_size", -1))
    return change(kind)


def size_of(table: pa.Table | pa.RecordBatch) -> int:
    try:
        return int(table.nbytes)
    except pa.ArrowTypeError:  # older Arrow cannot tell it for view types
        return int(table.get_total_buffer_size())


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
    if wider is None or (not is_text(wider.type) and any(is_text(one.type) for one in pair)):
        raise ValueError(
            f"Column {field.name!r} is {known.type} in {known_origin} and {field.type} in {origin}, and no "
            "type holds both. Give it one type, or leave it out with columns=."
        )
    return wider


def is_text(kind: pa.DataType) -> bool:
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
            raise ConfigError(f"The data has no column {name!r}. {suggest(name, present)}")


def check_distinct(names: Sequence[str], origin: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{origin} has {count} columns named {name!r}. Give each its own name.")


def with_declared(schema: pa.Schema, types: Mapping[str, pa.DataType] | None) -> pa.Schema:
    """The schema with the types that the user gave, and with their columns where it lacks them."""
    if not types:
        return schema
    present = [field.with_type(types.get(field.name, field.type)) for field in schema]
    return pa.schema([*present, *(pa.field(name, types[name]) for name in types if name not in schema.names)])
