"""What every kind of data is reduced to: a list of pieces that can each be read on their own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

Tables = Generator[pa.Table, None, None]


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

    def joined(self, following: Piece) -> Piece | None:
        """This piece and the next as one, if that is cheaper to read."""
        return None

    def detached(self) -> Piece:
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

    def current(self, world_size: int) -> Source:
        """The source as it is for a pass that starts now, on so many ranks."""
        return self


def read_piece(piece: Piece, skip: int = 0) -> Tables:
    """The tables that hold rows, less the first `skip` rows."""
    seen = 0
    with naming_errors(piece.name):
        for table in piece.tables():
            start, seen = max(skip - seen, 0), seen + table.num_rows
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
    left, start = sum(piece.weight for piece in pieces), 0
    for runs_left in range(min(count, len(pieces)), 0, -1):
        stop, weight = start + 1, pieces[start].weight
        while stop <= len(pieces) - runs_left and (2 * weight + pieces[stop].weight) * runs_left <= 2 * left:
            weight += pieces[stop].weight
            stop += 1
        runs.append(list(pieces[start:stop]))
        left, start = left - weight, stop
    return runs
