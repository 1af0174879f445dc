"""The first step of a stream: a source's rows in the order of a pass, and reading any stretch of it."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from trainhooks import ConfigError

from .._options import StreamOptions
from .._pieces import Piece, Source, read_piece, total_bytes, total_rows
from .._state import LANES, Bookmark, Order, Signature
from .._threads import chain_ahead
from .order import Mark, Shuffle, in_sequence, in_windows
from .step import Chunk, Chunks, Tally

WINDOW_BYTES = 48 << 20
WINDOW_ROWS = 131_072  # at most
UNSIZED_WINDOW_ROWS = 10_000  # at most, where the source does not tell its size
SOURCE_LANES = 64  # for all virtual ranks together, since each lane holds a table
STREAM_LANES = 256  # the same, for all sources together
TABLES_AHEAD = 8  # for each reading thread


@dataclass(frozen=True)
class SourceRows:
    source: Source
    options: StreamOptions = StreamOptions()  # noqa: RUF009 (it is frozen)
    columns: Sequence[str] = ()  # the one to pack, and others to keep with it if they are there
    # Set once it is opened.
    shuffle: Order = None
    readers: int = 1  # of the same stream in this process, which divide the reading ahead among them
    shares: Sequence[Sequence[Piece]] = ()  # of the virtual ranks, if it is shared out by pieces
    share: int = 0

    endless = False

    @property
    def signature(self) -> Signature:
        options = self.options
        settings = {
            "shuffle": options.shuffle,
            "seed": options.seed if options.shuffle else None,
            "shuffle_window": options.shuffle_window,
            "columns": options.columns and list(options.columns),
        }
        source = self.source
        former = source.former_identity or source.identity
        return Signature(
            options.name or "default", source.identity, settings, source.code or "", former_data=former
        )

    @cached_property
    def rows(self) -> int | None:
        return total_rows(self.source.pieces)

    @property
    def sources(self) -> list["SourceRows"]:
        return [self]

    def over(self, sources: Iterator["SourceRows"]) -> "SourceRows":
        return next(sources)

    def tally(self, pass_index: int, row: int, bookmark: Bookmark, shares: int) -> list[Tally]:
        return [(row, pass_index + (min(row * shares / self.rows, 1) if self.rows else 0))]

    def order(self, among: int, sources: int = 1) -> Order:
        """How to shuffle, if one process may host so many virtual ranks, each with so many sources."""
        if not self.options.shuffle:
            return None
        window = self.options.shuffle_window or self._default_window() // sources // min(among, SOURCE_LANES)
        return max(window, 1), min(max(min(SOURCE_LANES, STREAM_LANES // sources) // among, 1), LANES)

    def opened(self, order: Order, world_size: int, readers: int = 1) -> "SourceRows":
        """The rows as they are for a pass that starts now."""
        return replace(self, source=self.source.current(world_size), shuffle=order, readers=readers)

    def read(
        self, pass_index: int, start: int = 0, bookmark: Bookmark = None, stop: int | None = None
    ) -> Chunks:
        """Only the pieces that hold the rows are read, where that can be told."""
        pieces = self.source.pieces
        threads = max(self.source.threads // self.readers, 1)
        if self.shares:
            # Each pass takes the next share, so that a small share is not seen more often than a large one.
            pieces = self.shares[(self.share + pass_index) % len(self.shares)]
            pass_index = pass_index * len(self.shares) + self.share
        if self.shuffle is None:
            chunks = in_sequence(
                pieces, start, stop, Mark.of(bookmark), threads, max(TABLES_AHEAD // self.readers, 1)
            )
        else:
            shuffle = Shuffle(self.options.seed, pass_index, *self.shuffle)
            chunks = chain_ahead([in_windows(pieces, start, stop, Mark.of(bookmark), threads, shuffle)])
        with closing(chunks):
            for table, row, found in chunks:
                first = max(start - row, 0)
                last = table.num_rows if stop is None else min(stop - row, table.num_rows)
                if first < last:
                    yield Chunk(self.chosen(table).slice(first, last - first), row + first, found)

    def chosen(self, table: pa.Table) -> pa.Table:
        if not self.columns:
            return table
        if self.columns[0] not in table.schema.names:
            raise ConfigError(
                f"Stream {self.signature.name!r} has no column {self.columns[0]!r} to pack. Pass one of "
                f"{table.schema.names} as column=."
            )
        return table.select([name for name in self.columns if name in table.schema.names])

    def _default_window(self) -> int:
        rows = self.rows
        nbytes = total_bytes(self.source.pieces)
        most = WINDOW_ROWS if rows and nbytes else UNSIZED_WINDOW_ROWS
        if not rows or not nbytes:
            sizes = ((one.num_rows, one.nbytes) for piece in self.source.pieces for one in read_piece(piece))
            rows, nbytes = next(sizes, (1, 1))
        fitting = max(WINDOW_BYTES * rows // max(nbytes, 1), 1)
        # A power of two, so that a slightly different size estimate does not change the order.
        return most if fitting >= most else 1 << (fitting.bit_length() - 1)
