"""One way of reading a stream: which rank takes what, and where each of its iterators starts."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from trainhooks import ConfigError, get_logger

from ._background import chain_ahead
from ._iterator import Start, StreamIterator
from ._options import StreamOptions, checked
from ._order import SourceRows
from ._pace import Ledger
from ._positions import PositionStore
from ._reports import metrics
from ._sharing import Batches, Sharing, batches_in_pass, rank_batches
from ._state import Position, Signature, refusal, refusing_damage
from ._step import Step

log = get_logger(__name__)

BATCHES_AHEAD = 4


class Layout(NamedTuple):
    """The arguments of `to_torch` that decide a rank's batches."""

    batch_size: int
    virtual_ranks: int | None = None
    place: tuple[int, int] | None = None
    keep_all: bool = False

    @classmethod
    def checked(
        cls, batch_size: Any, virtual_ranks: Any, rank: Any, world_size: Any, keep_all: Any
    ) -> Layout:
        place = None
        if (rank is None) != (world_size is None):
            raise ConfigError("Give both rank and world_size, or neither.")
        if rank is not None:
            place = checked("rank", rank, 0), checked("world_size", world_size, 1)
            if place[0] >= place[1]:
                raise ConfigError(
                    f"rank must be less than world_size, and {rank} is not less than {world_size}."
                )
        virtual_ranks = None if virtual_ranks is None else checked("virtual_ranks", virtual_ranks, 1)
        return cls(
            checked("batch_size", batch_size, 1), virtual_ranks, place, checked("keep_all", keep_all, bool)
        )


@dataclass(frozen=True)
class Feed:
    step: Step[SourceRows]
    options: StreamOptions
    store: PositionStore
    layout: Layout
    idle_passes: int  # finished outside any run

    @cached_property
    def signature(self) -> Signature:
        settings = {
            "batch_size": self.layout.batch_size,
            **self.step.settings,
            "drop_last": self.options.drop_last,
        }
        if self.layout.keep_all:
            settings["keep_all"] = True
        code = " ".join(rows.source.code for rows in self.step.sources if rows.source.code)
        return Signature(self.options.name or "default", self.step.identity, settings, code)

    def length(self) -> int:
        rows = self.step.rows
        if rows is None:
            why = (
                "a mix has no end" if self.step.endless else "its rows cannot be counted without reading them"
            )
            raise TypeError(f"This stream has no length: {why}.")
        at = self.store.start_of(self.signature)
        sharing = self._sharing(at)
        whole = sharing.batches(rows)
        if at and at.batches and not at.finished and batches_in_pass(at, sharing, rows) != whole:
            # A framework would cut this pass, or every later one, to the wrong length.
            raise TypeError(
                "This stream has no length while it ends a pass begun with other batches or ranks."
            )
        return whole

    def iterator(
        self,
        read: Callable[[Start], Generator[tuple[Any, Position], None, None]],
        count_idle_pass: Callable[[], None] | None = None,
    ) -> StreamIterator[Any]:
        def on_end(start: Start, empty: bool) -> None:
            sharing = start.sharing
            if empty and (self.store.training or count_idle_pass) and not (sharing.keep_all and sharing.rank):
                needed = sharing.step_rows if sharing.drop_last else min(sharing.virtual, sharing.step_rows)
                few = needed > 1 and not sharing.keep_all
                lack = f"fewer than the {needed} rows that one step needs" if few else "no rows"
                raise ValueError(
                    f"Stream {self.signature.name!r} gives an empty epoch: it has {lack}. "
                    "Check its files, its filters and drop_last."
                )
            if count_idle_pass and not self.store.in_run:
                count_idle_pass()

        self.store.register(self.signature)
        ledger = Ledger(self.signature, None if self._plain else partial(metrics, self.step))
        return StreamIterator(self.store, ledger, self._find_start, read, on_end)

    @staticmethod
    def tables(start: Start) -> Batches:
        batches = rank_batches(*start)
        if isinstance(start.step, SourceRows):
            return batches
        # Tokenizers let go of the interpreter, so on a thread they work while the model does.
        return chain_ahead([batches], lambda _: 1 << 30, threads=1, limit=BATCHES_AHEAD << 30)

    @property
    def _plain(self) -> bool:
        return isinstance(self.step, SourceRows)

    def _sharing(self, at: Position | None) -> Sharing:
        rank, ranks = self.layout.place or self.store.place()
        virtual = self.layout.virtual_ranks or ranks
        if at and at.ranks and not self._plain:
            virtual = at.ranks
            if virtual % ranks:
                reason = f"it is shared out among {virtual} virtual ranks, which {ranks} ranks cannot divide"
                raise refusal(
                    self.signature.name, reason, f"Resume on a number of ranks that divides {virtual}"
                )
            if self.layout.virtual_ranks not in (None, virtual):
                log.warning(
                    "the stream keeps its saved virtual_ranks", stream=self.signature.name, saved=virtual
                )
        elif virtual % ranks:
            raise ConfigError(f"virtual_ranks={virtual} must be a multiple of the number of ranks, {ranks}.")
        return Sharing(
            self.layout.batch_size, rank, ranks, virtual, self.options.drop_last, self.layout.keep_all
        )

    def _find_start(self) -> Start:
        at = self.store.start_of(self.signature)
        sharing, step = self._sharing(at), self.step
        at = at or Position(0 if self.store.in_run else self.idle_passes)
        one_reader = step.rows is None and not step.endless
        if not at.orders:
            # Never by the real number of ranks where that must not change the order.
            among = 1 if one_reader else sharing.virtual if step.endless else self.layout.virtual_ranks or 1
            at = at._replace(orders=tuple(source.order(among, len(step.sources)) for source in step.sources))
        elif self._plain and any(at.orders) and at.batches and (at.spans is None) != one_reader:
            reason = "its rows can be counted in only one of the two places, and that changes their shuffle"
            raise refusal(self.signature.name, reason, "Read it from where it was until this pass ends")
        with refusing_damage():
            orders = list(zip(step.sources, at.orders, strict=True))
        hosted = 1 if one_reader else len(sharing.hosted)
        opened = step.over(source.opened(order, sharing.ranks, hosted) for source, order in orders)
        return Start(opened, sharing, at)
