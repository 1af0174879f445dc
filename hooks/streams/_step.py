"""What the steps of a stream have in common, so that each can be built on any other."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

# A step's own state, as plain data. That of a step over other steps holds theirs.
Bookmark = Mapping[str, Any]


class Chunk(NamedTuple):
    table: pa.Table
    row: int  # the number of its first row in the pass
    bookmark: Bookmark  # leads to this chunk or to an earlier one


class Step(Protocol):
    """Numbered rows, the same in every process. A stream cuts those of its last step into batches."""

    @property
    def identity(self) -> str:
        """Stands for the data that goes in."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """Whatever else decides the rows and their order."""

    @property
    def rows(self) -> int | None:
        """The rows in a pass, if that is certain."""

    def current(self, world_size: int) -> Step:
        """The step as it is for a pass that starts now."""

    def read(
        self, pass_index: int, start: int = 0, stop: int | None = None, bookmark: Bookmark | None = None
    ) -> Generator[Chunk, None, None]:
        """Rows `start` to `stop` of a pass. `bookmark` is that of a chunk at or before `start`."""
