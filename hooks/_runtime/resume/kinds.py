"""Tells the kinds of training data apart, and holds the two that know their own place."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

from .encoding import decode_foreign, digest, encode_foreign
from .generators import capture
from .loader import LoaderPass, layers_of
from .passes import Pass, Saved
from .read_again import IteratorPass, ReadAgainPass

T = TypeVar("T")

_SEQUENCE_ITERATORS = {kind.__iter__ for kind in (list, tuple, range, str)}


def pass_over(data: Any, bookmark: Any, spans_epochs: bool) -> Pass[Any]:
    inner = layers_of(data)[-1]
    finds_its_place = any(hasattr(one, "resumes_itself") for one in (inner, getattr(inner, "dataset", None)))
    holder = getattr(inner, "base_dataloader", inner)  # a wrapper may have the methods without a state
    kind: type[Pass[Any]]
    if getattr(type(data), "__iter__", None) in _SEQUENCE_ITERATORS:
        kind = SequencePass
    elif finds_its_place or not bookmark.is_exact:
        kind = Pass
    elif hasattr(inner, "__next__"):
        kind = IteratorPass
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
