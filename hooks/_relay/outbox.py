"""`Outbox`: sends a tracker's items in batches, and finds those that it refuses."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from .._values.logging import get_logger

# After this many refusals in a row, a name's refused batches are dropped whole: searching costs requests.
MAX_REFUSALS = 20

log = get_logger("trainhooks")


class Outbox:
    """Items that wait for a flush. See `Charts.outbox`. One thread may add while another flushes.

    `refusal` gives the reason if an error of `send` is a refusal. Unless `in_order`, a batch that fails
    otherwise goes to the back, so that the others get their turn.
    """

    def __init__(
        self,
        send: Callable[[list[Any]], str | None],
        size: int,
        refusal: Callable[[Exception], str | None],
        *,
        in_order: bool = True,
    ) -> None:
        self._send = send
        self._size = size
        self._refusal = refusal
        self._in_order = in_order
        self._waiting: deque[tuple[str, Any]] = deque()
        self._batches: deque[list[tuple[str, Any]]] = deque()
        self._refusals: Counter[str] = Counter()  # in a row, for each name that was ever refused
        self._is_flushing = False

    @property
    def is_empty(self) -> bool:
        return not (self._waiting or self._is_flushing)

    def add(self, name: str, item: Any) -> None:
        self._waiting.append((name, item))

    def flush(self) -> None:
        self._is_flushing = True
        # A name that was refused before travels alone, so that it holds up no other.
        groups: dict[str | None, list[tuple[str, Any]]] = {}
        for _ in range(len(self._waiting)):
            entry = self._waiting.popleft()
            groups.setdefault(entry[0] if entry[0] in self._refusals else None, []).append(entry)
        for group in groups.values():
            self._batches += (group[start : start + self._size] for start in range(0, len(group), self._size))
        while self._batches:
            batch = self._batches[0]
            try:
                reason = self._send([item for _, item in batch])
            except Exception as error:
                reason = self._refusal(error)
                if reason is None:
                    self._batches.rotate(0 if self._in_order else -1)
                    raise
            self._batches.popleft()
            if reason is not None:
                self._batches.extendleft(reversed(self._split(batch, reason)))
            elif batch[0][0] in self._refusals:
                self._refusals[batch[0][0]] = 0
        self._is_flushing = False

    def _split(self, batch: list[tuple[str, Any]], reason: str) -> list[list[tuple[str, Any]]]:
        """The halves of a refused batch: by name, and then by position. None once the culprit is found."""
        names = list(dict.fromkeys(name for name, _ in batch))
        if len(names) > 1:
            first = set(names[: len(names) // 2])
            return [[entry for entry in batch if (entry[0] in first) is wanted] for wanted in (True, False)]
        (name,) = names
        if len(batch) > 1 and self._refusals[name] < MAX_REFUSALS:
            return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        if name not in self._refusals:
            log.warning(f"{name!r} was refused ({reason[:300]}). What is refused stays in the journal only")
        self._refusals[name] += len(batch)
        return []
