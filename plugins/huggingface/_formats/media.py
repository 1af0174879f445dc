"""Images, audio and other media travel as bytes, because a path means nothing on another machine."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

MEDIA_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def stored_features(schema: pa.Schema) -> Any:
    """The features of a file that `datasets` wrote, if it may hold media."""
    if b"huggingface" not in (schema.metadata or {}) or not any("path" in str(kind) for kind in schema.types):
        return None
    from datasets import Features

    return Features.from_arrow_schema(schema)


def with_media_bytes(
    table: pa.Table, features: Mapping[str, Any] | None, tokens: Mapping[str, Any] | None = None
) -> pa.Table:
    """The table with the bytes of media that it holds by their paths. `tokens` are by Hub repository."""
    for name, feature in (features or {}).items():
        if _holds_media(feature) and name in table.schema.names and not _has_all_bytes(table[name]):
            from datasets.table import embed_array_storage

            embedded = embed_array_storage(table[name], feature, token_per_repo_id=dict(tokens or {}))
            table = table.set_column(table.schema.get_field_index(name), name, embedded)
    return table


def _holds_media(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(map(_holds_media, feature.values()))
    return hasattr(feature, "embed_storage") or (
        hasattr(feature, "feature") and _holds_media(feature.feature)
    )


def _has_all_bytes(column: pa.ChunkedArray) -> bool:
    is_flat = pa.types.is_struct(column.type) and "bytes" in column.type.names
    return bool(is_flat and pc.struct_field(column, "bytes").null_count == column.null_count)
