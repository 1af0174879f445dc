"""What every kind of data is reduced to: a list of pieces that can each be read on their own."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trainhooks import get_logger
from trainhooks.support import WarnOnce

Tables = Generator[pa.Table, None, None]

MOST_OPEN_PIECES = 256  # for all streams of a process together; each may hold a file and a table
CLOSED_PIECE_BYTES = 256 << 10  # what the reader of any further piece may hold

_free_places = threading.Semaphore(MOST_OPEN_PIECES)
_warn_once = WarnOnce(get_logger(__name__))


class Piece(ABC):
    """Rows that come out the same, and in the same order, however often and wherever they are read."""

    name: str = "the data"  # for messages, so free of secrets
    rows: int | None = None  # only when certain
    nbytes: int | None = None  # an estimate of the size in memory

    @property
    def weight(self) -> int:
        """The piece's share of its source, for balancing."""
        return self.rows if self.rows is not None else self.nbytes or 1

    @abstractmethod
    def tables(self) -> Iterator[pa.Table]:
        """The rows, in tables of up to a few megabytes: those are the unit of every memory bound."""

    def joined(self, following: "Piece") -> "Piece | None":
        """This piece and the next as one, if that is cheaper to read."""
        return None

    def detached(self) -> "Piece":
        """The form of this piece to send to another machine."""
        return self


@dataclass(eq=False)
class Source:
    """All the data of a stream."""

    pieces: Sequence[Piece]
    identity: str  # saved with a position; it should follow the content, not its location
    schema: pa.Schema | None = None  # if it is known before reading
    threads: int = 1  # how many pieces may be read at once
    code: str | None = None  # a further hash, such as of bytecode, that holds within one Python version
    former_identity: str | None = None  # what earlier versions of the plugin called the same rows

    def current(self, world_size: int) -> "Source":
        """The source as it is for a pass that starts now, on so many ranks."""
        return self

    def for_packing(self, length: int, eos: int | None) -> "Source":
        """The source as the documents that `pack` joins, each followed by `eos`, into rows of `length`."""
        return self


def read_piece(piece: Piece, skip: int = 0) -> Tables:
    """The tables that hold rows, less the first `skip` rows.

    While too many pieces are open, this one is closed after a few rows, and opened again for the next.
    """
    while not _free_places.acquire(blocking=False):
        held = []
        room = CLOSED_PIECE_BYTES
        with closing(_read_through(piece, skip)) as tables:
            while room > 0 and (table := next(tables, None)) is not None:
                rows = min(room * table.num_rows // max(table.nbytes, 1) + 1, table.num_rows)
                held.append(table.take(np.arange(rows)))  # a slice would keep the whole table
                room -= table.nbytes
                skip += rows
        table = None
        yield from held
        if room > 0:
            return
        _warn_once(
            "too many pieces are in use at once, so some are read several times; use smaller files or row "
            "groups, fewer sources, or fewer virtual ranks in a process",
            limit=MOST_OPEN_PIECES,
        )
    try:
        yield from _read_through(piece, skip)
    finally:
        _free_places.release()


def _read_through(piece: Piece, skip: int) -> Tables:
    seen = 0
    with naming_errors(piece.name):
        for table in piece.tables():
            start = max(skip - seen, 0)
            seen += table.num_rows
            if start < table.num_rows:
                yield table.slice(start) if start else table
    if piece.rows is not None and seen != piece.rows:
        raise OSError(f"{piece.name} gave {seen} rows and had {piece.rows}: it changed after read_dataset.")


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Make sure that an error says which data it is about."""
    try:
        yield
    except Exception as error:
        if name in str(error):
            raise
        if isinstance(error, pa.ArrowException) or type(error) in (OSError, EOFError):
            kind = OSError if isinstance(error, OSError) else ValueError
            raise kind(f"Cannot read {name}: {error}") from error
        error.add_note(f"While reading {name}")  # the user's own exception keeps its type
        raise


def total_rows(pieces: Iterable[Piece]) -> int | None:
    return _total([piece.rows for piece in pieces])


def total_bytes(pieces: Iterable[Piece]) -> int | None:
    return _total([piece.nbytes for piece in pieces])


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def partition(pieces: Sequence[Piece], count: int) -> list[list[Piece]]:
    """Cut the list into `count` runs of about equal weight, or into single pieces if there are fewer."""
    runs: list[list[Piece]] = []
    left = sum(piece.weight for piece in pieces)
    upcoming = list(reversed(pieces))
    for runs_left in range(min(count, len(pieces)), 0, -1):
        runs.append([upcoming.pop()])
        weight = runs[-1][0].weight
        while len(upcoming) >= runs_left and (2 * weight + upcoming[-1].weight) * runs_left <= 2 * left:
            weight += upcoming[-1].weight
            runs[-1].append(upcoming.pop())
        left -= weight
    return runs
