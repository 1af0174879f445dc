"""How each kind of training data gets to its place. A DataLoader over indices has a file of its own."""

from __future__ import annotations

import collections
import contextlib
import copy
import operator
import sys
import time
from collections.abc import Iterator
from typing import Any, TypeVar

from ..._values.logging import get_logger
from .encoding import decode_foreign, digest, encode_foreign
from .generators import Snapshot, capture, find_generators, restore
from .loader import LoaderPass, layers_of, pass_counters_of, raise_counters
from .passes import KEPT_BATCHES, Pass, Saved

T = TypeVar("T")

_SEQUENCE_ITERATORS = {kind.__iter__ for kind in (list, tuple, range, str)}
_PROBED_BATCHES = 4  # data that draws no random number for these is taken to draw none
_PROGRESS_SECONDS = 10

log = get_logger("trainhooks")


def pass_over(data: Any, bookmark: Any, spans_epochs: bool) -> Pass[Any]:
    inner = layers_of(data)[-1]
    finds_its_place = any(hasattr(one, "resumes_itself") for one in (inner, getattr(inner, "dataset", None)))
    holder = getattr(inner, "base_dataloader", inner)  # a wrapper may have the methods without a state
    kind: type[Pass[Any]]
    if getattr(type(data), "__iter__", None) in _SEQUENCE_ITERATORS:
        kind = SequencePass
    elif finds_its_place or hasattr(inner, "__next__") or not bookmark.is_exact:
        kind = Pass
    # The state of a `datasets` iterable leaves out its shuffle buffer.
    elif hasattr(holder, "load_state_dict") and not type(inner).__module__.startswith("datasets."):
        kind = StatefulPass
    elif _reads_by_index(inner):
        kind = LoaderPass
    else:
        kind = ReadAgainPass
    return kind(data, bookmark, spans_epochs)


def _reads_by_index(loader: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    if data is None or not isinstance(loader, data.DataLoader):
        return False
    # Some subclasses open one endless iterator when they are made, and never ask their sampler again.
    is_open = any(isinstance(value, Iterator) for name, value in vars(loader).items() if name != "_iterator")
    return not (is_open or isinstance(loader.dataset, data.IterableDataset))


class SequencePass(Pass[T]):
    """A list, a tuple or a range. Its own iterator is handed out, so that a batch costs nothing extra."""

    kind = "sequence"

    def __iter__(self) -> Iterator[T]:
        return self._batches

    @property
    def handed(self) -> int:
        skipped_by_user = self._handed if self.is_left_alone else 0
        return skipped_by_user + len(self._data) - operator.length_hint(self._batches)

    def _open(self, earlier: Saved | None) -> None:
        self._batches = iter(self._data)
        self._first = digest(self._data[:1])

    def release(self) -> None:
        """Its count comes from its iterator."""

    def _go_on(self, saved: Saved) -> None:
        # Nothing is known of the list that was saved, and a framework itself skips none of it.
        is_unknown = saved["kind"] is None and self._bookmark.state.framework != "loop"
        if is_unknown or (self._is_moved_on(saved) and digest(self._data[:1]) != self._first):
            self._leave_alone(saved)
            return
        self._open(None)
        self._batches.__setstate__(saved["done"])  # type: ignore[attr-defined]
        if saved["kind"] and self._bookmark.is_own_place and saved["first"] != self._first:
            self._bookmark.say_inexact("the list of batches is in another order now")
        self._bookmark.put_generators_back()


class StatefulPass(Pass[T]):
    """A loader with `state_dict`. Its state is taken with each batch, since it cannot be had afterwards."""

    kind = "stateful"

    def __init__(self, data: Any, bookmark: Any, spans_epochs: bool) -> None:
        super().__init__(data, bookmark, spans_epochs)
        self._loader = next(layer for layer in layers_of(data) if hasattr(layer, "load_state_dict"))
        self._states: dict[int, Any] = {}

    def _open(self, earlier: Saved | None) -> None:
        if earlier and self._bookmark.is_placing and self._load(earlier):
            # The state is of the pass before, which the loader must be taken through to its end.
            self._borrow_generators(capture({}))
            batches = iter(self._data)
            if earlier["has_ended"]:
                next(batches, None)
            self.give_back_generators()
        self._batches = iter(self._data)

    def _load(self, saved: Saved) -> bool:
        state = saved["state"] and self._bookmark.is_own_place and decode_foreign(saved["state"])
        if state:
            self._loader.load_state_dict(state)
        else:
            self._bookmark.say_inexact("this rank's state of the loader is missing, or is not plain data")
        return bool(state)

    def _go_on(self, saved: Saved) -> None:
        if not self._is_the_same(saved):
            return
        if not self._load(saved):
            self._leave_alone(saved)
            return
        self._batches = iter(self._data)
        self._bookmark.put_generators_back()

    def _fetch(self) -> T:
        if self.is_left_alone:
            return super()._fetch()
        state = self._bookmark.state
        is_ahead = self.begins_after + self._handed > state.finished
        if state.at_update or is_ahead or not self._states or self._handed == self.length:
            self._states[self._handed] = copy.deepcopy(self._loader.state_dict())
            for old in [count for count in self._states if self.begins_after + count < state.last_update]:
                del self._states[old]
        return next(self._batches)

    def _details(self, done: int, is_read: bool, doubts: list[str]) -> Saved:
        state = self._states.get(done)
        has_ended = self.has_ended and state is not None
        if state is None and (done == self._handed or self.is_over):
            state = self._loader.state_dict()
        if getattr(self._loader, "num_workers", 0):
            doubts.append("a loader with a state of its own does not save its workers' generators")
        return {"state": state and encode_foreign(state), "has_ended": has_ended}


class ReadAgainPass(Pass[T]):
    """Any other iterable that can start again. A resume reads up to its place, if it starts as it did."""

    kind = "iterable"

    def __init__(self, data: Any, bookmark: Any, spans_epochs: bool) -> None:
        super().__init__(data, bookmark, spans_epochs)
        self._own = find_generators(data=data)
        self._opening: Snapshot | None = None
        # Before the first batch and the latest ones, which may have been read ahead of a checkpoint.
        self._before: dict[int, Snapshot] = {}
        self._draws = False
        self._read_ahead: collections.deque[T] = collections.deque()  # by a resume
        self._has_persistent_workers = getattr(data, "persistent_workers", False)
        self._counters = pass_counters_of(data)
        self._passes_before: list[int] = []

    def _open(self, earlier: Saved | None) -> None:
        restore(earlier and earlier["own"], self._own)
        raise_counters(self._counters, [count + 1 for count in earlier["passes_before"]] if earlier else [])
        self._passes_before = [getattr(*counter) for counter in self._counters]
        self._opening = capture(self._own)
        self._batches = iter(self._data)

    def _fetch(self) -> T:
        if self._read_ahead:
            return self._read_ahead.popleft()
        if self.is_left_alone:
            return super()._fetch()
        number = self._handed + 1
        is_probe = number <= _PROBED_BATCHES
        if is_probe or self._draws:
            self._before[number] = capture(self._own)
            if number > KEPT_BATCHES + 1:
                self._before.pop(number - KEPT_BATCHES, None)
        batch = next(self._batches)
        if number == 1:
            batch = self._drop_claimed(batch)
            self._first = digest(batch)
        if is_probe and not self._draws:
            self._draws = repr(self._before[number]) != repr(capture(self._own))
        return batch

    def _go_on(self, saved: Saved) -> None:
        if not self._is_the_same(saved):
            return
        bookmark = self._bookmark
        self._opening = saved["opening"]
        self._before = {int(number): snapshot for number, snapshot in saved["before"].items()}
        self._draws = saved["draws"]
        self._is_unread = False
        self._passes_before = saved["passes_before"]
        raise_counters(self._counters, [count + saved["is_read"] for count in self._passes_before])
        self._borrow_generators(self._opening)
        try:
            if not saved["is_read"]:
                self._batches = iter(self._data)
                with contextlib.suppress(StopIteration):
                    self._read_again(saved)
        finally:
            self.give_back_generators()
        bookmark.put_generators_back()
        if bookmark.restores_generators:
            restore(saved["own"], self._own)

    def _read_again(self, saved: Saved) -> None:
        bookmark = self._bookmark
        reported = time.monotonic()
        for number in range(1, saved["handed"] + 1):
            restore(self._before.get(number), self._own)
            batch = next(self._batches)
            is_claimed = bookmark.claimed is not None
            if number == 1 and (is_claimed or (bookmark.is_own_place and digest(batch) != self._first)):
                if not is_claimed:
                    bookmark.say_inexact(
                        "the training data starts with another batch now, so it is left alone"
                    )
                self.is_left_alone = True
                self._read_ahead.append(self._drop_claimed(batch))
                return
            if number > saved["done"]:
                self._read_ahead.append(batch)
            if time.monotonic() > reported + _PROGRESS_SECONDS:
                reported = time.monotonic()
                log.warning("reading the data again up to the checkpoint", batch=number, of=saved["done"])

    def _details(self, done: int, is_read: bool, doubts: list[str]) -> Saved:
        if self._has_persistent_workers:
            doubts.append("the persistent workers of an iterable dataset start with new generators")
        wanted = [] if is_read else [1, *range(done, self._handed + 1)]
        now = capture(self._own)
        return {
            "handed": self._handed,
            "opening": None if is_read else self._opening,
            "before": {number: self._before[number] for number in wanted if number in self._before},
            "draws": self._draws,
            "passes_before": self._passes_before,
            "own": {name: now[name] for name in self._own},
        }
