"""Reads a worker's generators after each batch, in a form that is quick to make and to send."""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from collections.abc import Mapping
from typing import Any

from .generators import Snapshot, capture

_TWISTER = struct.Struct("625I")  # a key and a position: Python's state, and NumPy's in memory

# The arguments of `_python_state` and of `_numpy_state`, and all other generators' states.
Packed = tuple[Any, Any, Snapshot]


def pack_generators(own: Mapping[str, Any]) -> Packed:
    version, words, normal = random.getstate()
    numpy: Any = sys.modules.get("numpy.random")
    is_twister = hasattr(numpy, "get_bit_generator") and type(numpy.get_bit_generator()) is numpy.MT19937
    return (
        (version, _TWISTER.pack(*words), normal),
        _read_numpy(numpy) if is_twister else None,
        capture(own, leave_out=("python", "numpy") if is_twister else ("python",)),
    )


def unpack_generators(packed: Packed) -> Snapshot:
    """What `capture` would have given."""
    python, numpy, others = packed
    snapshot = {**others, "python": _python_state(*python)} if python else others
    return {**snapshot, "numpy": _numpy_state(*numpy)} if numpy else snapshot


def _read_numpy(numpy: Any) -> tuple[bytes, float | None]:
    """It makes normal numbers in pairs and keeps the second, which only a draw shows."""
    address = numpy.get_bit_generator().ctypes.state_address
    words = ctypes.string_at(address, _TWISTER.size)
    normal = numpy.standard_normal()
    if ctypes.string_at(address, _TWISTER.size) == words:
        numpy.set_state(_numpy_state(words, normal))
        return words, normal
    numpy.standard_normal()
    ctypes.memmove(address, words, _TWISTER.size)
    return words, None


def _python_state(version: int, words: bytes, normal: float | None) -> Any:
    return version, _TWISTER.unpack(words), normal


def _numpy_state(words: bytes, normal: float | None) -> Any:
    numbers = sys.modules["numpy"].frombuffer(words, "uint32")
    state = {"key": numbers[:-1], "pos": int(numbers[-1])}
    return {
        "bit_generator": "MT19937",
        "state": state,
        "has_gauss": int(normal is not None),
        "gauss": normal or 0.0,
    }
