"""The Arrow type of a column whose JSON values share no other type."""

from __future__ import annotations

import json
from typing import Any

import pyarrow as pa


class JsonValue(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **options: Any) -> Any:
        return None if self.value is None else json.loads(self.value.as_py())


class JsonValues(pa.ExtensionType):  # type: ignore[misc]
    """Stored as JSON text. Unlike Arrow's own JSON type, it gives the values in `to_pylist()`."""

    def __init__(self) -> None:
        super().__init__(pa.string(), "trainhooks.json")

    def __hash__(self) -> int:
        return hash(self.extension_name)

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> JsonValues:
        return cls()

    def __arrow_ext_scalar_class__(self) -> type[JsonValue]:
        return JsonValue


JSON_VALUES = JsonValues()
pa.register_extension_type(JSON_VALUES)
