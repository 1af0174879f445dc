"""The framing of an event file."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable


def as_record(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def _checksum(data: bytes) -> bytes:
    crc = _crc32c()(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@functools.cache
def _crc32c() -> Callable[[bytes], int]:
    """TensorBoard's own is pure Python, and would take half of the helper's time."""
    try:
        from google_crc32c import value as crc32c
    except ImportError:  # TensorBoard was installed without our extra
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c
    return crc32c  # type: ignore[no-any-return]
