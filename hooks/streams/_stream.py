"""The objects that `read_dataset` and `to_torch` return."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import cloudpickle
import pyarrow as pa

from trainhooks import ConfigError, require_extra

from ._iterator import Start, StreamIterator
from ._options import StreamOptions, checked
from ._positions import PositionStore
from ._sharing import Batches, Sharing, batches_left, rank_batches
from ._state import Position, Signature
from ._step import Step

if TYPE_CHECKING:
    import ray.data

DEFAULT_BATCH_SIZE = 4096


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

    def __init__(self, step: Step, options: StreamOptions, store: PositionStore) -> None:
        self._step, self._options, self._store = step, options, store
        self._batch_size = options.batch_size or DEFAULT_BATCH_SIZE
        self._idle_passes = 0
        settings = {
            "batch_size": self._batch_size,
            **step.settings,
            "drop_last": options.drop_last,
            "columns": options.columns and list(options.columns),
        }
        self._signature = Signature(options.name or "default", step.identity, settings)
        store.register(self._signature)

    def __repr__(self) -> str:
        rows = self._step.rows
        return f"<Stream {self._signature.name!r}: {'unknown' if rows is None else rows} rows>"

    def __iter__(self) -> Iterator[pa.Table]:
        return self._iterator(self._tables, may_be_empty=True)

    def __len__(self) -> int:
        """This rank's batches in a whole pass. Raises TypeError where that is not certain."""
        rows = self._step.rows
        if rows is None:
            raise TypeError("This stream has no length: its rows cannot be counted without reading them.")
        sharing = self._sharing(self._store.place()[1])
        at = self._store.start_of(self._signature)
        whole = sharing.batches(rows)
        if at and at.batches and not at.finished and at.batches + batches_left(at, sharing) != whole:
            # A framework would cut this pass, or every later one, to the wrong length.
            raise TypeError("This stream has no length while it ends a pass begun on other ranks.")
        return whole

    def __bool__(self) -> bool:
        return True

    def to_torch(
        self, transform: Callable[[dict[str, Any]], Any] | None = None, *, workers: int = 0
    ) -> TorchStream:
        """Batches as dicts of tensors, to hand to a training loop as they are.

        `transform` takes each such dict and returns the batch to train on. With `workers`, it runs
        in that many processes.
        """
        if self._options.batch_size is None:
            raise ConfigError("to_torch() needs a batch size: pass batch_size= to read_dataset.")
        if transform is not None and not callable(transform):
            raise ConfigError(f"transform must be a function that takes a batch, not {transform!r}.")
        return TorchStream(self, transform, checked("workers", workers, 0))

    def to_ray(self) -> ray.data.Dataset:
        """All rows, whatever the rank, as a Ray dataset that the cluster's workers read."""
        require_extra("ray", "ray")
        from ._ray import to_ray

        return to_ray(self._step.current(1), self._batch_size)

    def _sharing(self, ranks: int) -> Sharing:
        return Sharing(self._batch_size, ranks, self._options.drop_last)

    def _tables(self, start: Start) -> Batches:
        return rank_batches(start.step, self._sharing(start.ranks), start.rank, start.position)

    def _find_start(self) -> Start:
        rank, ranks = self._store.place()
        position = self._store.start_of(self._signature)
        if position is None:
            position = Position(0 if self._store.in_run else self._idle_passes)
        return Start(self._step.current(ranks), position, rank, ranks)

    def _iterator(
        self, read: Callable[[Start], Generator[tuple[Any, Position], None, None]], *, may_be_empty: bool
    ) -> StreamIterator[Any]:
        def on_end(start: Start, empty: bool) -> None:
            if empty and (self._store.training or not may_be_empty):
                needed = start.ranks * (self._batch_size if self._options.drop_last else 1)
                lack = "no rows" if needed == 1 else f"fewer than the {needed} rows that one step needs"
                raise ValueError(
                    f"Stream {self._signature.name!r} gives an empty epoch: it has {lack}. "
                    "Check its files, its filters and drop_last."
                )
            if not may_be_empty and not self._store.in_run:
                # Without a run nothing else counts epochs, and each must still be shuffled anew.
                self._idle_passes += 1

        return StreamIterator(self._store, self._signature, self._find_start, read, on_end)


class TorchStream(_PicklesFunctions):
    """A stream's batches as dicts of tensors. It takes the place of a `DataLoader`."""

    def __init__(
        self, stream: Stream, transform: Callable[[dict[str, Any]], Any] | None, workers: int
    ) -> None:
        self._stream, self._transform, self._workers = stream, transform, workers

    def __repr__(self) -> str:
        return f"{self._stream!r}.to_torch()"

    def __iter__(self) -> Iterator[Any]:
        return self._stream._iterator(self._batches, may_be_empty=False)

    def __len__(self) -> int:
        """This rank's batches in a whole pass. Raises TypeError where that is not certain."""
        return len(self._stream)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: object) -> Any:
        raise TypeError(
            "A stream has no index. It batches by itself, so use it in place of a DataLoader, not inside "
            "one. If your trainer builds its own DataLoader, override the method that does so."
        )

    def _batches(self, start: Start) -> Generator[tuple[Any, Position], None, None]:
        from ._tensors import Converter
        from ._workers import in_workers

        convert = Converter(self._transform)
        with closing(self._stream._tables(start)) as tables:
            if self._workers:
                yield from in_workers(tables, convert, self._workers, self._stream._options.seed, start.rank)
            else:
                # On the caller's thread, so that a transform's random numbers do not race with training's.
                for table, position in tables:
                    yield convert(table), position
