"""Keeps under Comet's limit on values a minute: by thinning batch metrics, and by pacing what is sent."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterator

from ._wire import Point

MINUTE = 60.0
# Shares of the limit. What they leave is for summaries, which are never thinned.
_FULL_SHARE = 0.9
_TRICKLE_SHARE = 0.05


class _LastMinute:
    """A count over a sliding minute."""

    def __init__(self) -> None:
        self._entries: deque[tuple[float, int]] = deque()
        self._total = 0

    def add(self, now: float, count: int) -> None:
        self._total += count
        # One entry for each tenth of a second keeps memory flat, however fast the loop.
        if self._entries and int(self._entries[-1][0] * 10) == int(now * 10):
            count += self._entries.pop()[1]
        self._entries.append((now, count))

    def total(self, now: float) -> int:
        while self._entries and self._entries[0][0] <= now - MINUTE:
            self._total -= self._entries.popleft()[1]
        return self._total


class Thinner:
    """Decides by the events' own clock, so a backlog is thinned no more than the live run would have been."""

    def __init__(self, limit: float) -> None:
        self.offered = self.kept = 0
        self._limit = limit
        self._offered, self._kept = _LastMinute(), _LastMinute()
        self._latest: dict[str, Point] = {}
        self._next_at = 0.0

    def admit(self, points: list[Point], now: float, *, is_batch: bool) -> list[Point]:
        """The points to send now. While it thins, that is each batch metric's latest, at intervals."""
        self.offered += len(points)
        self._offered.add(now, len(points))
        full = _FULL_SHARE * self._limit
        kept, offered = self._kept.total(now), self._offered.total(now)
        if is_batch and offered <= full:
            points = self._take_latest() + points
        elif is_batch:
            self._latest.update((point.name, point) for point in points)
            if now < self._next_at or kept > full + _TRICKLE_SHARE * self._limit:
                return []
            points = self._take_latest()
            share = _FULL_SHARE if kept + len(points) <= full else _TRICKLE_SHARE
            interval = MINUTE * len(points) / (share * self._limit)
            # Counted from when it was due, since steps do not come exactly then.
            self._next_at = max(self._next_at, now - interval) + interval
        self._kept.add(now, len(points))
        self.kept += len(points)
        return points

    @property
    def dropped(self) -> int:
        return self.offered - self.kept - len(self._latest)

    def rest(self) -> list[Point]:
        """Each batch metric's last value, if that is still held back."""
        self.kept += len(self._latest)
        return self._take_latest()

    def _take_latest(self) -> list[Point]:
        points, self._latest = list(self._latest.values()), {}
        return points


class Pacer:
    """A backlog must not arrive faster than the limit either."""

    def __init__(self) -> None:
        self._sent = _LastMinute()

    @contextlib.contextmanager
    def room_for(self, count: int, limit: float) -> Iterator[None]:
        """Sleeps until this many values may be sent, and counts them unless the sending fails."""
        while self._sent.total(time.monotonic()) + count > limit:
            time.sleep(0.25)
        yield
        self._sent.add(time.monotonic(), count)
