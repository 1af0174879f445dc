"""A DataLoader over a map-style dataset. It gets to its place by skipping indices, and loading none."""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ..._values.errors import StateError
from . import samplers
from .generators import Snapshot, capture, find_generators, restore
from .passes import KEPT_BATCHES, Pass, Saved, length_of
from .workers import WorkerLog

T = TypeVar("T")

# Wrappers that give one batch for each of the loader's: by class, where each keeps it.
_WRAPPERS = {"DataLoaderShard": "base_dataloader", "_FabricDataLoader": "_dataloader", "tqdm": "iterable"}
# Accelerate's and Fabric's loaders count their passes, and give that to their data as its epoch.
_PASS_COUNTERS = ("iteration", "_num_iter_calls")


def layers_of(data: Any) -> list[Any]:
    """The data, and what lies inside each wrapper that is known."""
    inside = next((_WRAPPERS[cls.__name__] for cls in type(data).__mro__ if cls.__name__ in _WRAPPERS), None)
    return [data, *(layers_of(getattr(data, inside)) if inside else ())]


def pass_counters_of(data: Any) -> list[tuple[Any, str]]:
    fields = [(layer, getattr(layer, "__dict__", {})) for layer in layers_of(data)]
    return [(layer, name) for layer, own in fields for name in _PASS_COUNTERS if type(own.get(name)) is int]


def raise_counters(counters: list[tuple[Any, str]], counts: list[int]) -> None:
    """A higher count stands, since the user has set it for a new epoch."""
    for (owner, name), count in zip(counters, counts, strict=False):
        setattr(owner, name, max(getattr(owner, name), count))


def is_followed(loader: Any) -> bool:
    return isinstance(loader._index_sampler, _Indices)


class _Indices:
    """Stands for the sampler in a loader's iterator. It outlives a pass where the workers persist."""

    def __init__(self, sampler: Any, run_id: str | None) -> None:
        self.sampler = sampler
        self.run_id = run_id  # that started the workers
        self.draws: Callable[[], Iterator[Any]] | None = None  # none if an evaluation reads the same loader
        self.seeding: Snapshot | None = None  # from which the workers' seed was drawn
        self.log: WorkerLog | None = None

    def __iter__(self) -> Iterator[Any]:
        return self.draws() if self.draws else iter(self.sampler)

    def __len__(self) -> int:
        return len(self.sampler)


class LoaderPass(Pass[T]):
    """Private to torch are the loader's `_get_iterator` and `_iterator`, and that one's `_index_sampler`."""

    kind = "loader"

    def __init__(self, data: Any, bookmark: Any, spans_epochs: bool) -> None:
        super().__init__(data, bookmark, spans_epochs)
        loader = layers_of(data)[-1]
        self._loader = loader
        self._order = samplers.Order(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        self._own = self._order.seeds | find_generators(
            rows=self._order.chain[-1],
            batches=self._order.sampler,
            seed=loader.generator,
            dataset=loader.dataset,
            collate_fn=loader.collate_fn,
        )
        self._pass_counters = pass_counters_of(data)
        self._passes_before = [getattr(*counter) for counter in self._pass_counters]
        running = loader._iterator if loader.persistent_workers else None
        if running is not None and not isinstance(running._index_sampler, _Indices):
            running._index_sampler = _Indices(self._order.sampler, None)
        fresh = _Indices(self._order.sampler, bookmark.state.id)
        self._indices: _Indices = fresh if running is None else running._index_sampler
        self._rest: Iterator[Any] | None = None  # the indices that a resume has left
        self._starting: list[Snapshot] | None = None  # the generators that the workers start with
        self._offset = 0  # the batches before the first one that is loaded
        self._loaded_with: dict[int, Snapshot] = {}  # by batch, for those that this process loads ahead
        self._thread = threading.get_ident()
        self._is_threaded = False  # whether another thread draws the indices

    # An ordinary pass

    def _follow(self, previous: Pass[T]) -> None:
        super()._follow(previous)
        if isinstance(previous, LoaderPass):
            self._order.lists.originals = previous._order.lists.originals

    def _open(self, earlier: Saved | None) -> None:
        if earlier:
            self._carry_over(earlier)
        self._batches = self._while_opening(iter, self._data)

    def _fetch(self) -> T:
        try:
            return self._fetch_first() if self._is_unread else next(self._batches)
        finally:
            if self._set_aside:
                self.give_back_generators()

    def _fetch_first(self) -> T:
        self._is_unread = False
        if self._rest is not None:
            # What opening draws is not drawn again: the checkpoint's generators have it behind them.
            self._borrow_generators(capture(self._own))
            self._batches = self._while_opening(iter, self._data)
        for _ in range(self._handed - self._offset):  # workers start with a whole round of batches
            self._while_opening(next, self._batches)
        batch: T = self._while_opening(next, self._batches)
        return batch

    def _while_opening(self, step: Callable[[Any], Any], argument: Any) -> Any:
        """A wrapper may open the loader only at its own first batch."""
        self._loader._get_iterator = self._make_iterator
        self._indices.draws = self._draws
        try:
            return step(argument)
        finally:
            del self._loader._get_iterator
            self._indices.draws = None

    def _make_iterator(self) -> Any:
        twin = copy.copy(self._loader)
        indices = self._indices
        vars(twin)["sampler" if twin.batch_sampler is None else "batch_sampler"] = indices
        if twin.num_workers:
            indices.log = WorkerLog(twin, self._starting)
            twin.collate_fn = indices.log.agent.collate
            twin.worker_init_fn = indices.log.agent.set_up
            self._borrow_generators(indices.seeding)
            indices.seeding = indices.seeding or capture(self._own)
        return type(twin)._get_iterator(twin)

    def _draws(self) -> Iterator[Any]:
        """The sampler is opened when it would have been, unless the workers' seed is being drawn again."""
        draws = self._rest
        if draws is None and not self._set_aside:
            draws = self._order.open(self._own)
        # Weakly, or the iterator and its workers would live on until the next garbage collection.
        return LoaderPass._follow_draws(weakref.proxy(self), draws)

    def _follow_draws(self, draws: Iterator[Any] | None) -> Iterator[Any]:
        self.give_back_generators()
        if self._indices.log:
            self._indices.log.restart()
        followed = self._order.follow(draws or self._order.open(self._own), self._own)
        self._is_threaded = threading.get_ident() != self._thread
        if self._is_threaded:  # it shares the generators with the step, so they must stay as they are
            yield from followed
        for indices in followed:
            number = self._order.drawn
            self._borrow_generators(self._loaded_with.get(number))
            # A batch that this process loads before its turn may lie between a checkpoint and its resume.
            if (
                self.begins_after + number > self._bookmark.state.finished + 1
                and not self._loader.num_workers
            ):
                self._loaded_with[number] = capture(self._own)
                self._loaded_with.pop(number - KEPT_BATCHES, None)
            yield indices
            self.give_back_generators()

    def _details(self, done: int, is_read: bool, doubts: list[str]) -> Saved:
        loader = self._loader
        log = self._indices.log
        if self._is_threaded and not loader.num_workers and not is_read:
            doubts.append("the loader reads ahead on a thread, which shares its generators with the step")
        if self._indices.run_id is None:
            doubts.append("the loader's persistent workers were started before training")
        elif (
            log
            and self.is_over
            and loader.persistent_workers
            and self._offset + log.batches < self._order.drawn
        ):
            doubts.append("persistent workers were still loading batches that the epoch did not use")
        turn = loader.num_workers or 1
        rounds = (done - self._offset) // turn
        workers = log.after(None if is_read else rounds) if log else self._starting
        are_needed = loader.persistent_workers or not is_read
        now = capture(self._own)
        return {
            "order": None if self.is_over else self._order.describe(done),
            "lists": self._order.lists.describe(at_opening=False) if self.is_over else {},
            "rows": length_of(loader.dataset),
            "loaded_with": {number: one for number, one in self._loaded_with.items() if number > done},
            "num_workers": loader.num_workers,
            "reload_from": done if is_read else self._offset + rounds * turn,
            "workers": workers if are_needed else None,
            "seeding": self._indices.seeding if are_needed else None,
            "own": {name: now[name] for name in self._own},
            "seeds": self._seeds(),
            "passes_before": self._passes_before,
            "counters": [getattr(*counter) for counter in [*self._pass_counters, *self._order.counters]],
        }

    def _seeds(self) -> dict[str, int]:
        return {name: one.initial_seed() for name, one in self._own.items() if hasattr(one, "initial_seed")}

    # After a resume

    def _carry_over(self, earlier: Saved) -> None:
        raise_counters([*self._pass_counters, *self._order.counters], earlier["counters"])
        self._passes_before = [getattr(*counter) for counter in self._pass_counters]
        self._restore_own(earlier)
        if self._bookmark.is_own_place:
            self._order.lists.put_back(earlier["lists"], is_new_epoch=True)
        if self._loader.persistent_workers:
            self._take_workers(earlier)

    def _restore_own(self, saved: Saved) -> None:
        """Another seed stands, since the user has set it for a new epoch."""
        seeds = self._seeds()
        kept = [name for name in saved["own"] if saved["seeds"].get(name) == seeds.get(name)]
        if self._bookmark.is_own_place:
            restore({name: saved["own"][name] for name in kept}, self._own)

    def _take_workers(self, saved: Saved) -> None:
        bookmark = self._bookmark
        if self._indices.run_id != bookmark.state.id:  # an earlier run's have other generators
            self._loader._iterator = None
            self._indices = _Indices(self._order.sampler, bookmark.state.id)
        if saved["num_workers"] != self._loader.num_workers:
            bookmark.say_inexact("the loader has another number of workers now")
        elif bookmark.restores_generators and self._indices.log is None:
            self._indices.seeding = saved["seeding"]
            self._starting = saved["workers"]

    def _go_on(self, saved: Saved) -> None:
        bookmark = self._bookmark
        is_loader = saved["kind"] == self.kind
        is_same_data = is_loader and saved["rows"] == length_of(self._loader.dataset)
        is_dealt_anew = is_same_data and self._order.needs_dealing(saved["order"], bookmark.is_own_place)
        is_moved_on = is_loader and self._is_moved_on(saved)
        if not (is_dealt_anew or is_moved_on or self._is_the_same(saved)):
            return
        if self._loader.num_workers and not getattr(self._loader, "in_order", True) and not saved["is_read"]:
            raise StateError(
                "with in_order=False nothing tells which rows are done: resume from an epoch's end"
            )
        self._take_workers(saved)
        epochs = [getattr(*counter) for counter in self._order.counters]
        self._borrow_generators(capture(self._own))
        try:
            rest = self._deal_anew(saved) if is_dealt_anew else self._skip(saved, is_moved_on)
        finally:
            self.give_back_generators()
        bookmark.put_generators_back()
        self._restore_own(saved)
        if saved["is_read"]:
            raise_counters(self._order.counters, epochs)
        self._passes_before = saved["passes_before"]
        for (owner, name), count in zip(self._pass_counters, self._passes_before, strict=False):
            setattr(owner, name, count + (self.batches_left == 0))  # an empty pass is never opened
        if self.batches_left == 0:
            self._batches = rest  # running out may make the sampler draw
        else:
            self._rest = rest

    def _deal_anew(self, saved: Saved) -> Iterator[Any]:
        batches = self._order.deal_anew(saved["order"], self._loader.dataset, self._own)
        if self._bookmark.is_own_place:
            self._bookmark.say_inexact("the rows that are left are shared out anew")
        self._stand_at(self._order.drawn)
        self._offset = self._handed
        self._starting = None
        return iter(batches)

    def _skip(self, saved: Saved, is_moved_on: bool) -> Iterator[Any]:
        bookmark = self._bookmark
        start = saved["reload_from"] if self._starting else saved["done"]
        rest = self._order.skip(
            saved, start, self._own, is_moved_on=is_moved_on, is_own=bookmark.is_own_place
        )
        self._offset = self._order.drawn
        if self._offset != start:
            bookmark.say_inexact("the loader was moved on to the middle of a round of its workers")
        if is_moved_on:
            self.batches_left = self.length
            self.whole_length = saved["length"]
        if bookmark.restores_generators:
            self._loaded_with = {int(number): snapshot for number, snapshot in saved["loaded_with"].items()}
        return rest
