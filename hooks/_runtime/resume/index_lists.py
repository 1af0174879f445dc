"""Lists of indices that a sampler shuffles in place, so that an epoch's order follows from the last one's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .encoding import digest


class IndexLists:
    """Notes the samplers' lists as a pass opens. Only those that a pass has changed are saved.

    Attributes:
        originals: For each of those, a digest of how it was before its first change.
    """

    def __init__(self, samplers: list[Any]) -> None:
        self.originals: dict[str, int] = {}
        self._samplers = samplers
        self._at_opening: dict[str, Any] = {}

    def note_opening(self) -> None:
        self._at_opening = {path: _plain(indices) for path, indices in self._find()}

    def describe(self, *, at_opening: bool) -> dict[str, Any]:
        saved = {}
        for path, indices in self._find():
            now = _plain(indices)
            then = self._at_opening.get(path, now)
            if now != then or path in self.originals:
                saved[path] = self.originals.setdefault(path, digest(then)), then if at_opening else now
        return saved

    def put_back(self, saved: dict[str, Any], *, is_new_epoch: bool) -> None:
        """A list that the user has made anew stands."""
        for path, indices in self._find() if saved else ():
            original, then = saved.get(path, (None, []))
            now = _plain(indices)
            if path in saved and (digest(now) == original if is_new_epoch else _sorted(now) == _sorted(then)):
                indices[:] = indices.new_tensor(then) if hasattr(indices, "new_tensor") else _plain(then)
                self.originals[path] = original

    def _find(self) -> Iterator[tuple[str, Any]]:
        for level, sampler in enumerate(self._samplers):
            is_torchs = type(sampler).__module__.startswith("torch.")
            for name, value in () if is_torchs else getattr(sampler, "__dict__", {}).items():
                buckets = value.values() if isinstance(value, dict) else [value]
                for number, bucket in enumerate(buckets):
                    if not _holds_indices(bucket):
                        break
                    yield f"{level}.{name}.{number}", bucket


def _holds_indices(value: Any) -> bool:
    """An array of whole numbers, a list of them, or a list of such lists."""
    if hasattr(value, "dtype"):
        return "int" in str(value.dtype) and value.ndim in (1, 2)
    if type(value) is not list:
        return False
    rows = value if set(map(type, value)) == {list} else [value]
    return all(set(map(type, row)) <= {int} for row in rows)


def _plain(indices: Any) -> list[Any]:
    """A copy, as lists."""
    if hasattr(indices, "tolist"):
        return list(indices.tolist())
    return [list(one) for one in indices] if indices and type(indices[0]) is list else list(indices)


def _sorted(indices: list[Any]) -> list[int]:
    rows = indices if indices and type(indices[0]) is list else [indices]
    return sorted(index for row in rows for index in row)
