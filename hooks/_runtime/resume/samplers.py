"""The order of one pass's indices: what settles it, and how it is drawn again and checked at a resume."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

from ..._values.errors import StateError
from ..._values.logging import get_logger
from . import dealing
from .encoding import digest
from .generators import capture, restore
from .index_lists import IndexLists
from .passes import ACCEPT, KEPT_BATCHES, Saved

_HEAD = 8  # the indices of a batch that are compared
_OTHER_ORDER = (
    "the sampler gives another order than at the checkpoint, so rows would be lost or repeated. "
    f"Make its order follow from a seed and the epoch, {ACCEPT}"
)
_UNKNOWN_ORDER = (
    "this rank shuffles on its own, and rank 0 saved without its generators, so rows would be lost or "
    f"repeated. Call loop.should_stop(sync=True) on all ranks before a save, {ACCEPT}"
)

log = get_logger("trainhooks")


class _Seed(NamedTuple):
    """Some samplers keep torch's seed, which is another in a new process. It is saved like a generator."""

    sampler: Any

    def getstate(self) -> Any:
        return self.sampler.initial_seed, (), None

    def setstate(self, state: Any) -> None:
        self.sampler.initial_seed = state[0]


class Order:
    """`own` is always the generators that the loader holds, by name."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.chain = [sampler]
        while (inner := _inside(self.chain[-1])) is not None and len(self.chain) < 8:
            self.chain.append(inner)
        self.counters = [(one, "epoch") for one in self.chain if type(_fields(one).get("epoch")) is int]
        seeded = [one for one in self.chain if "initial_seed" in _fields(one)]
        self.seeds = {"initial_seed": _Seed(seeded[-1])} if seeded else {}
        self.lists = IndexLists(self.chain)
        self.drawn = 0
        self._is_drawn_out = False
        self._origin: Saved = {}  # all that settles it, and a digest of its first batch
        self._heads: dict[int, Any] = {}  # of the latest batches
        self._is_dealt_anew = False
        self._uncounted_rows = 0  # finished under an earlier deal, less what as many batches hold now

    def open(self, own: Mapping[str, Any]) -> Iterator[Any]:
        self._origin = {
            "opening": capture(own),
            "epochs": [getattr(*counter) for counter in self.counters],
            "deal": dealing.deal_of(self.sampler),
        }
        self.lists.note_opening()
        draws: Iterator[Any] = iter(self.sampler)
        return draws

    def follow(self, draws: Iterator[Any], own: Mapping[str, Any]) -> Iterator[Any]:
        if "first" not in self._origin:
            self._origin["drawing"] = capture(own)
        for indices in draws:
            self.drawn += 1
            self._heads[self.drawn] = _head(indices)
            self._heads.pop(self.drawn - 2 * KEPT_BATCHES, None)
            if "first" not in self._origin:
                self._origin["first"] = digest(_head(indices))
            yield indices
        self._is_drawn_out = True

    def describe(self, done: int) -> Saved:
        return {
            "origin": {**self._origin, "lists": self.lists.describe(at_opening=True)},
            "last": digest(self._heads[done]) if done in self._heads else None,
            "drawn": self.drawn,
            "is_drawn_out": self._is_drawn_out,
            "is_dealt_anew": self._is_dealt_anew,
            "finished_rows": self._uncounted_rows + done * dealing.rows_per_iteration(self.sampler),
        }

    def needs_dealing(self, saved: Saved, is_own: bool) -> bool:
        then = saved["origin"].get("deal")
        now = dealing.deal_of(self.sampler)
        if not (then and now and "first" in saved["origin"]):
            return False
        is_changed = (then["ranks"], then["size"]) != (now["ranks"], now["size"])
        return is_changed or saved["is_dealt_anew"] or (now["ranks"] > 1 and not is_own)

    def deal_anew(self, saved: Saved, dataset: Any, own: Mapping[str, Any]) -> list[Any]:
        """This rank's batches of the rows that are left. `drawn` then counts back from the pass's end."""
        self._origin = saved["origin"]
        for sampler in dealing.possible_orders(self.sampler, dataset, self._origin["deal"]):
            order = list(self._draw_again(chain(sampler), own))
            if _is_as_saved(dealing.first_batch(order, self._origin["deal"]), self._origin["first"]):
                batches = dealing.deal_out(order, saved["finished_rows"], self.sampler)
                self.drawn = max(len(self.sampler) - len(batches), 0)
                self._is_dealt_anew = True
                self._uncounted_rows = saved["finished_rows"] - self.drawn * dealing.rows_per_iteration(
                    self.sampler
                )
                return batches
        raise StateError(_OTHER_ORDER)

    def skip(
        self, saved: Saved, start: int, own: Mapping[str, Any], *, is_moved_on: bool, is_own: bool
    ) -> Iterator[Any]:
        """The indices after batch `start`, or after the finished ones where the user has skipped those."""
        data = sys.modules["torch"].utils.data
        sampler = self.sampler
        done = saved["done"]
        order = saved["order"]
        self._origin = order["origin"]
        # Skipping rows is several times quicker than making batches of them.
        is_by_row = type(sampler) is data.BatchSampler
        source = self._draw_again(chain(sampler.sampler) if is_by_row else sampler, own)
        draws = (
            iter(data.BatchSampler(source, sampler.batch_size, sampler.drop_last)) if is_by_row else source
        )
        if "first" not in self._origin:
            return draws
        before = None if is_own else repr(capture(own))
        first = list(islice(draws, 1))
        rest: Iterator[Any] = chain(first, draws)
        if before and before != repr(capture(own)):
            raise StateError(_UNKNOWN_ORDER)
        if not is_moved_on and is_own and not _is_as_saved(first and first[0], self._origin["first"]):
            rest = _moved_on_by_user(rest, saved)
            is_moved_on = True
        self.drawn = done if is_moved_on else start
        if not is_moved_on:
            passed = start - 1 if start > 2 else 0
            if passed:
                skipped = (passed - 1) * (sampler.batch_size if is_by_row else 1)
                next(islice(source, skipped, skipped), None)
                rest = draws
            kept = list(islice(rest, done - passed))
            if is_own and done and not _is_as_saved(kept and kept[-1], order["last"]):
                raise StateError(_OTHER_ORDER)
            rest = chain(kept[start - passed :], rest)
        # What was drawn before the checkpoint must not draw on the checkpoint's generators.
        ahead = list(rest if order["is_drawn_out"] else islice(rest, max(order["drawn"] - self.drawn, 0)))
        return chain(ahead, rest)

    def _draw_again(self, indices: Iterable[Any], own: Mapping[str, Any]) -> Iterator[Any]:
        """A batch sampler opens its rows only at its first batch. So does a `chain` in its place."""
        for (sampler, name), epoch in zip(self.counters, self._origin.get("epochs", ()), strict=False):
            setattr(sampler, name, epoch)
        self.lists.put_back(self._origin["lists"], is_new_epoch=False)
        self.lists.note_opening()
        restore(self._origin.get("opening"), own)
        draws = iter(indices)
        restore(self._origin.get("drawing"), own)
        return draws


def _moved_on_by_user(rest: Iterator[Any], saved: Saved) -> Iterator[Any]:
    """A sampler with a start still tells the whole length, but gives just the batches that are left."""
    if saved["length"] is None:
        log.warning("the resume is not exact: the endless sampler starts elsewhere now, so it is left alone")
        return rest
    batches = list(rest)
    if len(batches) != saved["length"] - saved["done"] or not saved["done"]:
        raise StateError(_OTHER_ORDER)
    return iter(batches)


def _inside(sampler: Any) -> Any:
    return _fields(sampler).get("batch_sampler", _fields(sampler).get("sampler"))


def _fields(thing: object) -> dict[str, Any]:
    return getattr(thing, "__dict__", {})


def _head(indices: Any) -> Any:
    return indices[:_HEAD] if isinstance(indices, list) else indices


def _is_as_saved(indices: Any, saved_digest: int | None) -> bool:
    return saved_digest in (None, digest(_head(indices)))
