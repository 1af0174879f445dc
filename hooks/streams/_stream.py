"""The objects that `read_dataset`, `mix`, `pack` and `to_torch` return."""

from __future__ import annotations

import math
import numbers
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

import cloudpickle
import pyarrow as pa

from trainhooks import ConfigError, require_extra

from ._feed import Feed, Layout
from ._iterator import Start
from ._mix import Mix
from ._options import StreamOptions, checked
from ._order import SourceRows
from ._pack import Pack
from ._positions import PositionStore
from ._state import Position
from ._step import Step
from ._tokens import Encoder

if TYPE_CHECKING:
    import ray.data

DEFAULT_BATCH_SIZE = 4096
DEFAULT_PACKED_BATCH_SIZE = 64


class _PicklesFunctions:
    """Pickles lambdas and closures too, as datasets and transforms are full of them."""

    def __getstate__(self) -> tuple[dict[str, Any], bytes]:
        # These two must stay shared with whatever else is in the same pickle.
        shared = {
            name: value for name, value in vars(self).items() if isinstance(value, PositionStore | Stream)
        }
        return shared, cloudpickle.dumps({name: vars(self)[name] for name in vars(self).keys() - shared})

    def __setstate__(self, state: tuple[dict[str, Any], bytes]) -> None:
        vars(self).update(state[0], **pickle.loads(state[1]))


class Stream(_PicklesFunctions):
    """A description of data to read. Iterating it gives this rank's batches as `pyarrow.Table`s."""

    def __init__(self, step: Step[SourceRows], options: StreamOptions, store: PositionStore) -> None:
        self._step, self._options, self._store = step, options, store
        default = DEFAULT_PACKED_BATCH_SIZE if self._packed else DEFAULT_BATCH_SIZE
        self._layout = Layout(options.batch_size or default)
        self._idle_passes = 0
        store.register(self._feed().signature)

    def __repr__(self) -> str:
        rows = "endless" if self._step.endless else "unknown" if self._step.rows is None else self._step.rows
        return f"<Stream {self._feed().signature.name!r}: {rows} rows>"

    def __iter__(self) -> Iterator[pa.Table]:
        feed = self._feed()
        return feed.iterator(feed.tables)

    def __len__(self) -> int:
        """This rank's batches in a whole pass. Raises TypeError where that is not certain."""
        return self._feed().length()

    def __bool__(self) -> bool:
        return True

    def pack(
        self,
        tokenizer: Any = None,
        *,
        length: int,
        column: str = "text",
        eos: int | Literal[False] | None = None,
    ) -> Stream:
        """Join the documents, each followed by `eos`, and cut them into rows of exactly `length` tokens.

        Args:
            tokenizer: A loaded tokenizer, or a function from a list of texts to lists of ids. Without
                one, `column` holds lists of ids.
            length: The tokens in each row's `input_ids`, `labels` and `position_ids`.
            column: The column of documents.
            eos: The id that ends a document: by default the tokenizer's, and none if it is `False`.
        """
        if self._packed:
            raise ConfigError("This stream is packed already. Pack either before you mix, or afterwards.")
        length, column = checked("length", length, 1), checked("column", column, str)
        documents = self._step.over(source.only(column) for source in self._step.sources)
        step = Pack(documents, Encoder(tokenizer, column, eos), length)
        self._store.unregister(self._feed().signature)
        return Stream(step, self._options, self._store)

    def to_torch(
        self,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        workers: int = 0,
        batch_size: int | None = None,
        virtual_ranks: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        keep_all: bool = False,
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
        """
        batch_size = self._options.batch_size if batch_size is None else batch_size
        if batch_size is None:
            raise ConfigError("to_torch() needs a batch size: pass batch_size= to it or to read_dataset.")
        if transform is not None and not callable(transform):
            raise ConfigError(f"transform must be a function that takes a batch, not {transform!r}.")
        if keep_all and self._step.endless:
            raise ConfigError("keep_all=True needs a stream that ends, and a mix does not.")
        layout = Layout.checked(batch_size, virtual_ranks, rank, world_size, keep_all)
        workers = checked("workers", workers, 0)
        self._store.unregister(self._feed().signature)
        self._store.register(self._feed(layout).signature)
        return TorchStream(self, layout, transform, workers)

    def to_ray(self) -> ray.data.Dataset:
        """All rows, whatever the rank, as a Ray dataset that the cluster's workers read."""
        step = self._step
        if not isinstance(step, SourceRows):
            raise ConfigError("A mixed or packed stream cannot go to Ray. Call to_ray() on its sources.")
        require_extra("ray", "ray")
        from ._ray import to_ray

        return to_ray(step.opened(step.order(1), 1), self._layout.batch_size)

    @property
    def _packed(self) -> bool:
        return any(source.column for source in self._step.sources)

    def _feed(self, layout: Layout | None = None) -> Feed:
        return Feed(self._step, self._options, self._store, layout or self._layout, self._idle_passes)


def mix(
    streams: Iterable[Stream],
    weights: Iterable[float] | None = None,
    *,
    seed: int = 0,
    name: str | None = None,
) -> Stream:
    """A stream without end that draws on the others. One that runs out starts its next pass.

    Args:
        streams: What `read_dataset`, `pack` or `mix` returned.
        weights: Each stream's share of the rows, on any scale; equal by default.
        seed: Decides the order in which the streams take their turns.
        name: The name of the position, which is saved by the plugin that made the first stream.
    """
    given = (
        list(streams) if isinstance(streams, Iterable) and not isinstance(streams, _PicklesFunctions) else []
    )
    if not given or not all(isinstance(stream, Stream) for stream in given):
        raise ConfigError("mix() takes a list of streams from read_dataset or pack. Call to_torch() last.")
    shares = [1.0] * len(given) if weights is None else list(weights) if isinstance(weights, Iterable) else []
    valid = all(isinstance(share, numbers.Real) and 0 <= float(share) < math.inf for share in shares)
    if len(shares) != len(given) or not valid or not any(shares):
        raise ConfigError(
            f"weights must be {len(given)} numbers, one for each stream, that are not negative and not "
            f"all 0, not {weights!r}."
        )
    parts = tuple(stream._step for stream, share in zip(given, shares, strict=True) if share)
    if len({stream._packed and _length(stream._step) for stream in given}) > 1:
        raise ConfigError("Pack all the streams of a mix to the same length, or none of them.")
    # Rounded, so that [7, 3] and [0.7, 0.3] are the same mix.
    total = math.fsum(shares)
    step = Mix(
        parts, tuple(float(f"{share / total:.14g}") for share in shares if share), checked("seed", seed, 0)
    )
    name = None if name is None else checked("name", name, str)
    return Stream(
        step, StreamOptions(given[0]._options.batch_size, seed=step.seed, name=name), given[0]._store
    )


def _length(step: Step[SourceRows]) -> int:
    return _length(step.parts[0]) if isinstance(step, Mix) else int(step.settings["length"])


class TorchStream(_PicklesFunctions):
    """A stream's batches as dicts of tensors. It takes the place of a `DataLoader`."""

    def __init__(
        self, stream: Stream, layout: Layout, transform: Callable[[dict[str, Any]], Any] | None, workers: int
    ) -> None:
        self._stream, self._layout, self._transform, self._workers = stream, layout, transform, workers

    def __repr__(self) -> str:
        return f"{self._stream!r}.to_torch()"

    def __iter__(self) -> Iterator[Any]:
        return self._stream._feed(self._layout).iterator(self._batches, self._count_idle_pass)

    def __len__(self) -> int:
        """This rank's batches in a whole pass. Raises TypeError where that is not certain."""
        return self._stream._feed(self._layout).length()

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: object) -> Any:
        raise TypeError(
            "A stream has no index. It batches by itself, so use it in place of a DataLoader, not inside "
            "one. If your trainer builds its own DataLoader, attach its adapter or override that method."
        )

    def _count_idle_pass(self) -> None:
        # Without a run nothing else counts epochs, and each must still be shuffled anew.
        self._stream._idle_passes += 1

    def _batches(self, start: Start) -> Generator[tuple[Any, Position], None, None]:
        from ._tensors import Converter, pinned
        from ._workers import in_workers

        convert = Converter(self._transform)
        with closing(Feed.tables(start)) as tables:
            if self._workers:
                batches = in_workers(
                    tables, convert, self._workers, self._stream._options.seed, start.sharing.rank
                )
            else:
                # On the caller's thread, so that a transform's random numbers do not race with training's.
                batches = ((convert(table), position) for table, position in tables)
            with closing(batches):
                for batch, position in batches:
                    yield pinned(batch), position
