"""Sharing a source's pieces out among virtual ranks, which needs no row counts."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from .._pieces import Piece

# The data is measured in slots, so many to a share. A share's size is then off by a quarter at most.
SLOTS = 4


def share_out(pieces: Sequence[Piece], count: int) -> list[list[Piece]]:
    """Consecutive runs of about equal weight. A piece is split only where it lies well across a border."""
    shares: list[list[Piece]] = [[] for _ in range(count)]
    edges = [0, *accumulate(piece.weight for piece in pieces)]
    total = max(edges[-1], 1)
    for piece, (low, high) in zip(pieces, pairwise(edges), strict=True):
        first, stop = ((2 * edge * SLOTS * count + total) // (2 * total) for edge in (low, high))
        turns = [slot // SLOTS for slot in sorted(range(first, stop), key=lambda slot: slot % SLOTS)]
        owners = set(turns) or {min((low + high) * count // (2 * total), count - 1)}
        for owner in owners:
            shares[owner].append(piece if len(owners) == 1 else _Strided(piece, np.equal(turns, owner)))
    return shares


class _Strided(Piece):
    """The rows of a piece for which `turns`, repeated, is true."""

    def __init__(self, piece: Piece, turns: np.typing.NDArray[np.bool_]) -> None:
        self._piece = piece
        self._turns = turns
        self.name = piece.name
        if piece.rows is not None:
            rounds, rest = divmod(piece.rows, len(turns))
            self.rows = int(rounds * turns.sum() + turns[:rest].sum())

    @property
    def weight(self) -> int:
        return max(self._piece.weight * int(self._turns.sum()) // len(self._turns), 1)

    def tables(self) -> Iterator[pa.Table]:
        row = 0
        for table in self._piece.tables():
            yield table.filter(self._turns[np.arange(row, row + table.num_rows) % len(self._turns)])
            row += table.num_rows
