"""The framing of an event file."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

_HEADER = struct.Struct("<QI")  # the data's length, and the checksum of that
_CHECKSUM_BYTES = 4


def as_record(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def data_in(path: Path) -> Iterator[bytes]:
    """That of each record, up to one that is torn or damaged."""
    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size and header[8:] == _checksum(header[:8]):
            data = file.read(_HEADER.unpack(header)[0])
            if file.read(_CHECKSUM_BYTES) != _checksum(data):
                return
            yield data


def _checksum(data: bytes) -> bytes:
    crc = _crc32c()(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc32c() -> Callable[[bytes], int]:
    """TensorBoard's own is pure Python, and would take half of the helper's time."""
    from google_crc32c import value

    return value  # type: ignore[no-any-return]
