"""A checkpoint that was reported, and may not exist yet."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable
from time import monotonic

# A store that takes longer to answer is asked so seldom that training spends a hundredth of its time on it.
_SLOW_SECONDS = 0.001


@dataclasses.dataclass(eq=False)
class AwaitedCheckpoint:
    path: str
    written: Callable[[], bool] | None
    next_look: float = 0.0

    def exists(self, *, last_look: bool) -> bool:
        if self.written and not self.written():
            return False
        if "://" not in self.path:
            return os.path.exists(self.path)
        if (began := monotonic()) < self.next_look and not last_look:
            return False
        found = _exists_in_store(self.path)
        if (seconds := monotonic() - began) > _SLOW_SECONDS:
            self.next_look = began + 100 * seconds
        return found


def _exists_in_store(url: str) -> bool:
    """Only the client that the user has already loaded is asked. Without one, their word stands."""
    try:
        store, path = sys.modules["fsspec"].core.url_to_fs(url)
        store.info(path)
    except Exception as error:
        return not isinstance(error, FileNotFoundError)
    return True
