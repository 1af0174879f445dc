"""Images, audio and other media travel as bytes, because a path means nothing on another machine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

MEDIA_TYPE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


@dataclass(frozen=True)
class Media:
    features: Mapping[str, Any]
    tokens: Mapping[str, Any] = field(repr=False)

    @classmethod
    def in_features(cls, features: Mapping[str, Any] | None, tokens: Mapping[str, Any]) -> Media | None:
        found = {name: feature for name, feature in (features or {}).items() if _holds_media(feature)}
        return cls(found, tokens) if found else None

    @classmethod
    def in_schema(cls, schema: pa.Schema) -> Media | None:
        """The media columns of a file that `datasets` wrote."""
        if b"huggingface" not in (schema.metadata or {}) or not any("path" in str(t) for t in schema.types):
            return None
        from datasets import Features

        return cls.in_features(Features.from_arrow_schema(schema), {})

    def embed(self, table: pa.Table) -> pa.Table:
        from datasets.table import embed_array_storage

        for name, feature in self.features.items():
            at = table.schema.get_field_index(name)
            if at >= 0 and not _has_all_bytes(table[name]):
                embedded = embed_array_storage(table[name], feature, token_per_repo_id=dict(self.tokens))
                table = table.set_column(at, name, embedded)
        return table


def _holds_media(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(map(_holds_media, feature.values()))
    return hasattr(feature, "embed_storage") or (
        hasattr(feature, "feature") and _holds_media(feature.feature)
    )


def _has_all_bytes(column: pa.ChunkedArray) -> bool:
    if not pa.types.is_struct(column.type) or column.type.get_field_index("bytes") < 0:
        return False
    return bool(pc.struct_field(column, "bytes").null_count == column.null_count)
