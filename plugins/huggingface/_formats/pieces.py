"""The piece that most readers make."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from trainhooks.streams import Piece


@dataclass(eq=False)
class FunctionPiece(Piece):
    """A piece whose tables a function gives."""

    read: Callable[[], Iterable[pa.Table]]
    name: str = "the dataset"
    rows: int | None = None
    nbytes: int | None = None
    own_weight: int | None = None

    @property
    def weight(self) -> int:
        return super().weight if self.own_weight is None else self.own_weight

    def tables(self) -> Iterator[pa.Table]:
        return iter(self.read())
