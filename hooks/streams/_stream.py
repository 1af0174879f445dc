"""The objects that `read_dataset`, `mix`, `pack` and `to_torch` return."""

from __future__ import annotations

import math
import pickle
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import cloudpickle
import pyarrow as pa

from trainhooks import ConfigError, require_extra
from trainhooks.support import Count, Rule, Text, Whole, checked

from ._feed import Feed, Start
from ._iterator import StreamIterator
from ._options import StreamOptions
from ._positions.store import PositionStore
from ._state import Position
from ._steps.mix import Mix
from ._steps.pack import Pack
from ._steps.source import SourceRows
from ._steps.step import Step
from ._steps.tokens import Encoder

if TYPE_CHECKING:
    import ray.data

DEFAULT_BATCH_SIZE = 4096
DEFAULT_PACKED_BATCH_SIZE = 64

VirtualRanks = Annotated[int, Rule(lambda count: 1 <= count <= 4096, "a whole number from 1 to 4096")]


class _Batches:
    """What a stream and its tensors have in common."""

    resumes_itself = True

    def __init__(self, feed: Feed, store: PositionStore, idle_passes: list[int]) -> None:
        self._feed = feed
        self._store = store
        self._idle_passes = idle_passes  # the number finished outside any run, shared with `to_torch()`
        store.register(feed.signature)

    def __len__(self) -> int:
        """This rank's batches in a whole pass. Raises TypeError where that is not certain."""
        return self._feed.length(self._store)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        rows = (
            "endless"
            if self._feed.step.endless
            else "unknown"
            if self._feed.rows is None
            else self._feed.rows
        )
        return f"<{type(self).__name__} {self._feed.signature.name!r}: {rows} rows>"

    def __getstate__(self) -> tuple[PositionStore, bytes]:
        """Pickles lambdas and closures too. The store must stay shared with the rest of the same pickle."""
        return self._store, cloudpickle.dumps({**vars(self), "_store": None})

    def __setstate__(self, state: tuple[PositionStore, bytes]) -> None:
        vars(self).update(pickle.loads(state[1]), _store=state[0])


class Stream(_Batches):
    """A description of data to read. Iterating it gives this rank's batches as `pyarrow.Table`s."""

    def __init__(self, step: Step[SourceRows], options: StreamOptions, store: PositionStore) -> None:
        self._step = step
        default = DEFAULT_PACKED_BATCH_SIZE if _packed_length(step) else DEFAULT_BATCH_SIZE
        super().__init__(Feed(step, options, options.batch_size or default), store, [0])

    def __iter__(self) -> Iterator[pa.Table]:
        return StreamIterator(self._feed, self._store, Start.tables, self._idle_passes, counts=False)

    @checked
    def pack(
        self,
        tokenizer: Any = None,
        *,
        length: Count,
        column: Text | None = None,
        eos: Whole | Literal[False] | None = None,
    ) -> Stream:
        """Join the documents, each followed by `eos`, and cut them into rows of exactly `length` tokens.

        Args:
            tokenizer: A loaded tokenizer, or a function from a list of texts to lists of ids. Without
                one, `column` holds lists of ids.
            length: The tokens in each row's `input_ids`, `labels` and `position_ids`.
            column: The column of documents: by default `"text"`, or `"input_ids"` if there is only that.
            eos: The id that ends a document: by default the tokenizer's, and none if it is `False`.
        """
        if _packed_length(self._step):
            raise ConfigError("This stream is packed already. Pack either before you mix, or afterwards.")
        schema = self._step.sources[0].source.schema
        names = schema.names if schema and tokenizer is None else ()
        default = "input_ids" if "input_ids" in names and "text" not in names else "text"
        encoder = Encoder(tokenizer, column or default, eos)
        self._retire()
        return Stream(
            Pack(_as_documents(self._step, encoder, length), encoder, length), self._feed.options, self._store
        )

    @checked
    def to_torch(
        self,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        workers: Whole = 0,
        batch_size: Count | None = None,
        virtual_ranks: VirtualRanks | None = None,
        rank: Whole | None = None,
        world_size: Count | None = None,
        keep_all: bool = False,
        per_step: Count | None = None,
    ) -> TorchStream:
        """Batches as dicts of tensors, to hand to a training loop as they are.

        Args:
            transform: Takes each such dict and returns the batch to train on.
            workers: The processes in which `transform` runs.
            batch_size: The rows in a batch on each rank; by default that of `read_dataset`.
            virtual_ranks: Share the data out among so many ranks, and deal those to the real ones. A step
                then holds the same rows on any number of ranks that divides this one.
            rank: With `world_size`, the data-parallel place of this process, where it is not the run's.
            world_size: The number of data-parallel ranks.
            keep_all: Give every row once, for an evaluation, even if ranks then differ by a batch.
            per_step: The batches that each training step takes, if your own code stands in between.
        """
        feed = self._feed
        batch_size = batch_size or feed.options.batch_size
        if batch_size is None:
            raise ConfigError("to_torch() needs a batch size: pass batch_size= to it or to read_dataset.")
        if keep_all and self._step.endless:
            raise ConfigError("keep_all=True needs a stream that ends, and a mix does not.")
        place = None if rank is None or world_size is None else (rank, world_size)
        if (rank, world_size) != (None, None) and not (place and place[0] < place[1]):
            raise ConfigError("Give both rank and world_size, or neither. rank must be less than world_size.")
        self._retire()
        feed = Feed(feed.step, feed.options, batch_size, virtual_ranks, place, keep_all, per_step)
        return TorchStream(feed, self, transform, workers)

    def to_ray(self) -> ray.data.Dataset:
        """All rows, whatever the rank, as a Ray dataset that the cluster's workers read."""
        step = self._step
        if not isinstance(step, SourceRows):
            raise ConfigError("A mixed or packed stream cannot go to Ray. Call to_ray() on its sources.")
        require_extra("ray", "ray")
        from ._outputs.ray_data import to_ray

        return to_ray(step.opened(step.order(1), 1), self._feed.batch_size)

    def _retire(self) -> None:
        """This stream has only served to make another, so no saved position is waiting for it."""
        self._store.known = [one for one in self._store.known if one != self._feed.signature]


def _packed_length(step: Step[SourceRows] | None) -> int | None:
    if isinstance(step, Mix):
        return _packed_length(next(iter(step.parts.values())))
    return step.length if isinstance(step, Pack) else None


def _as_documents(step: Step[SourceRows], encoder: Encoder, length: int) -> Step[SourceRows]:
    """The step over only the columns to pack."""
    sources = [
        replace(rows, source=rows.source.for_packing(length, encoder.eos), columns=encoder.columns)
        for rows in step.sources
    ]
    for rows in sources:
        if rows.source.schema:
            rows.chosen(rows.source.schema.empty_table())
    step = step.over(iter(sources))
    if isinstance(step, Mix):
        return replace(
            step, unused={name: _as_documents(one, encoder, length) for name, one in step.unused.items()}
        )
    return step


@checked
def mix(
    streams: Iterable[Stream],
    weights: Iterable[float] | None = None,
    *,
    seed: Whole = 0,
    name: Text | None = None,
) -> Stream:
    """A stream without end that draws on the others. One that runs out starts its next pass.

    Args:
        streams: What `read_dataset`, `pack` or `mix` returned.
        weights: Each stream's share of the rows, on any scale; equal by default.
        seed: Decides the order in which the streams take their turns.
        name: The name of the position, which is saved by the plugin that made the first stream.
    """
    given = [] if isinstance(streams, _Batches) else list(streams)
    if not given or not all(isinstance(stream, Stream) for stream in given):
        raise ConfigError("mix() takes a list of streams from read_dataset or pack. Call to_torch() last.")
    shares = [1.0] * len(given) if weights is None else list(map(float, weights))
    if len(shares) != len(given) or not any(shares) or not all(0 <= share < math.inf for share in shares):
        raise ConfigError(
            f"weights must be {len(given)} numbers, one for each stream, that are not negative and not "
            f"all 0, not {weights!r}."
        )
    if len({_packed_length(stream._step) for stream in given}) > 1:
        raise ConfigError("Pack all the streams of a mix to the same length, or none of them.")
    parts: dict[str, Step[SourceRows]] = {}
    unused: dict[str, Step[SourceRows]] = {}
    uses: Counter[str] = Counter()
    for stream, share in zip(given, shares, strict=True):
        # Streams without a name, or with the same one, are known by their places.
        own = stream._feed.options.name or ""
        uses[own] += 1
        (parts if share else unused)[own if own and uses[own] == 1 else f"{own}#{uses[own]}"] = stream._step
    # Rounded, so that [7, 3] and [0.7, 0.3] are the same mix.
    rounded = [float(f"{share / math.fsum(shares):.14g}") for share in shares if share]
    options = StreamOptions(given[0]._feed.options.batch_size, seed=seed, name=name)
    return Stream(Mix(name or "default", parts, [(0, rounded)], seed, unused), options, given[0]._store)


class TorchStream(_Batches):
    """A stream's batches as dicts of tensors. It takes the place of a `DataLoader`."""

    def __init__(
        self, feed: Feed, stream: Stream, transform: Callable[[dict[str, Any]], Any] | None, workers: int
    ) -> None:
        super().__init__(feed, stream._store, stream._idle_passes)
        self._transform = transform
        self._workers = workers

    def __iter__(self) -> Iterator[Any]:
        return StreamIterator(self._feed, self._store, self._batches, self._idle_passes, counts=True)

    def __getitem__(self, index: object) -> Any:
        raise TypeError(
            "A stream has no index. It batches by itself, so use it in place of a DataLoader, not inside "
            "one. If your trainer builds its own DataLoader, attach its adapter or override that method."
        )

    def _batches(self, start: Start) -> Generator[tuple[Any, Position], None, None]:
        from ._outputs.tensors import Converter, pinned
        from ._outputs.workers import in_workers

        convert = Converter(self._transform)
        with closing(start.slices()) as slices:
            if self._workers:
                batches = in_workers(
                    slices, convert, self._workers, self._feed.options.seed, start.sharing.rank
                )
            else:
                # On the caller's thread, so that a transform's random numbers do not race with training's.
                batches = ((convert(rows), position) for rows, position in slices)
            with closing(batches):
                for batch, position in batches:
                    yield pinned(batch), position
