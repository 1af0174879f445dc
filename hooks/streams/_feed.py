"""One way of reading a stream: which rank takes what, and where each of its iterators starts."""

from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from trainhooks import ConfigError, get_logger

from ._options import StreamOptions
from ._positions.store import PositionStore
from ._ranks.batches import Batches, Sharing, batches_in_pass, rank_batches
from ._state import Position, Signature, dealt, refusal, refusing_damage
from ._steps.changes import continued, with_phases
from ._steps.source import SourceRows
from ._steps.step import Step
from ._tables import concat
from ._threads import chain_ahead

log = get_logger(__name__)

BATCHES_AHEAD = 4


class Start(NamedTuple):
    """The opened steps, and from where and for which rank an iterator reads them."""

    step: Step[SourceRows]
    sharing: Sharing
    position: Position

    def slices(self) -> Batches:
        batches = rank_batches(*self)
        if isinstance(self.step, SourceRows):
            return batches
        # Tokenizers let go of the interpreter, so on a thread they work while the model does.
        return chain_ahead([batches], depth=BATCHES_AHEAD)

    def tables(self) -> Generator[tuple[pa.Table, Position], None, None]:
        with closing(self.slices()) as batches:
            yield from ((concat(slices), position) for slices, position in batches)

    def metrics(self, at: Position) -> dict[str, float]:
        """Each source's rows and passes, over all virtual ranks."""
        step = self.step
        tallies = [
            with_phases(
                step.over(replace(one, share=index) for one in step.sources), at, index, starts
            ).tally(0, dealt(at.row, index, at.ranks), bookmark, at.ranks)
            for index, (_, bookmark, starts) in enumerate(at.shares)
        ] or [step.tally(at.pass_index, at.row, at.bookmark, 1)]
        names = [source.signature.name for source in step.sources]
        uses = Counter(names)
        found = {}
        for index, (name, parts) in enumerate(zip(names, zip(*tallies, strict=True), strict=True)):
            label = name if uses[name] == 1 else f"{name}-{index}"
            found[f"stream/{label}/passes"] = sum(passes for _, passes in parts) / len(parts)
            found[f"stream/{label}/rows"] = sum(rows for rows, _ in parts)
        return found


@dataclass(frozen=True)
class Feed:
    step: Step[SourceRows]
    options: StreamOptions
    # The arguments of `to_torch`.
    batch_size: int
    virtual_ranks: int | None = None
    place: tuple[int, int] | None = None
    keep_all: bool = False
    per_step: int | None = None

    @cached_property
    def signature(self) -> Signature:
        rows = self.step.signature
        settings = {"batch_size": self.batch_size, **rows.settings, "drop_last": self.options.drop_last}
        return replace(rows, settings={**settings, "keep_all": True} if self.keep_all else settings)

    @property
    def rows(self) -> int | None:
        return self.step.rows if isinstance(self.step, SourceRows) else None

    def length(self, store: PositionStore) -> int:
        if self.rows is None:
            why = (
                "a mix has no end" if self.step.endless else "its rows cannot be counted without reading them"
            )
            raise TypeError(f"This stream has no length: {why}.")
        at = store.start_of(self.signature) or Position()
        sharing = self._sharing(at, store)
        whole = sharing.steps(self.rows)[0]
        if at.batches and not at.finished and batches_in_pass(at, sharing, self.rows) != whole:
            # A framework would cut this pass, or every later one, to the wrong length.
            raise TypeError(
                "This stream has no length while it ends a pass begun with other batches or ranks."
            )
        return whole

    def _sharing(self, at: Position, store: PositionStore) -> Sharing:
        rank, ranks = self.place or store.place()
        virtual = self.virtual_ranks or ranks
        if at.ranks and not isinstance(self.step, SourceRows):
            virtual = at.ranks
            if virtual % ranks:
                reason = f"it is shared out among {virtual} virtual ranks, which {ranks} ranks cannot divide"
                raise refusal(
                    self.signature.name, reason, f"Resume on a number of ranks that divides {virtual}"
                )
            if self.virtual_ranks not in (None, virtual):
                log.warning(
                    "the stream keeps its saved virtual_ranks", stream=self.signature.name, saved=virtual
                )
        elif virtual % ranks:
            raise ConfigError(f"virtual_ranks={virtual} must be a multiple of the number of ranks, {ranks}.")
        step_rows = self.batch_size * ranks
        return Sharing(step_rows, rank, ranks, virtual, self.options.drop_last, self.keep_all, at.evens_out)

    def find_start(self, store: PositionStore, idle_passes: int) -> Start:
        step = self.step
        at = store.start_of(self.signature) or Position(0 if store.in_run else idle_passes)
        sharing = self._sharing(at, store)
        one_reader = self.rows is None and not step.endless
        if step.endless:
            sources = len(step.sources)
            step, at = continued(step, at, lambda source: source.order(sharing.virtual, sources))
        elif not at.orders:
            # Never by the real number of ranks, which must not change the order.
            at = at._replace(orders=[step.sources[0].order(1 if one_reader else self.virtual_ranks or 1)])
        elif (
            isinstance(step, SourceRows)
            and any(at.orders)
            and at.batches
            and (at.spans is None) != one_reader
        ):
            reason = "its rows can be counted in only one of the two places, and that changes their shuffle"
            raise refusal(self.signature.name, reason, "Read it from where it was until this pass ends")
        with refusing_damage():
            orders = list(zip(step.sources, at.orders, strict=True))
        readers = 1 if one_reader else len(sharing.hosted) * len(orders)
        opened = step.over(source.opened(order, sharing.ranks, readers) for source, order in orders)
        return Start(opened, sharing, at)
