"""The step that joins documents and cuts them into rows of one length."""

from __future__ import annotations

import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainhooks import StateError

from ._order import SourceRows
from ._state import Bookmark, as_count, refusing_damage
from ._step import Chunk, Chunks, Step, Tally
from ._tokens import Encoder, Ids

NO_LABEL = -100
CHUNK_TOKENS = 1 << 16  # at most, since a resume and the metrics go by the chunks' bookmarks
GROUP_SIZES = 16 << 10, 1 << 20  # the least and the most bytes to tokenise at once


class _Mark(NamedTuple):
    row: int = 0
    document: int = 0  # the one in which that row starts
    offset: int = 0  # its tokens that earlier rows hold
    checksum: int | None = None  # of the row, to notice a tokenizer that has changed
    inner: Bookmark = None  # leads to that document

    @classmethod
    def of(cls, saved: Bookmark) -> _Mark:
        with refusing_damage():
            if saved is None:
                return cls()
            row, document, offset, checksum = map(as_count, saved[:4])
            return cls(row, document, offset, checksum, saved[4])


@dataclass(frozen=True)
class Pack:
    documents: Step[SourceRows]  # of one column
    encoder: Encoder
    length: int

    rows = None

    @property
    def identity(self) -> str:
        return self.documents.identity

    @property
    def settings(self) -> dict[str, Any]:
        encoder = self.encoder
        own = {"column": encoder.column, "eos": encoder.eos, "tokenizer": encoder.fingerprint}
        return {**self.documents.settings, "length": self.length, **own}

    @property
    def endless(self) -> bool:
        return self.documents.endless

    @property
    def sources(self) -> list[SourceRows]:
        return self.documents.sources

    def over(self, sources: Iterator[SourceRows]) -> Pack:
        return replace(self, documents=self.documents.over(sources))

    def tally(self, pass_index: int, row: int, bookmark: Bookmark, shares: int) -> list[Tally]:
        mark = _Mark.of(bookmark)
        return self.documents.tally(pass_index, mark.document, mark.inner, shares)

    def read(self, pass_index: int, start: int = 0, bookmark: Bookmark = None) -> Chunks:
        saved, length = _Mark.of(bookmark), self.length
        row, document, skip = saved[:3]
        # The tokens that no row holds yet, and where `document` and those after it begin in them.
        tokens = begins = np.empty(0, np.int64)
        marks: list[tuple[int, Bookmark]] = []  # the bookmarks of those documents, each from a document on
        with closing(self.documents.read(pass_index, document, saved.inner)) as chunks:
            for table, first, inner in self._groups(chunks):
                ids, starts = self.encoder(table.column(0))
                begins = np.concatenate([begins, starts + len(tokens) - skip])
                tokens, skip = np.concatenate([tokens, ids[skip:]]), 0
                marks.append((first, inner))
                used = len(tokens) // length * length
                if (
                    used
                    and row == saved.row
                    and saved.checksum not in (None, zlib.crc32(tokens[:length].data))
                ):
                    raise StateError(
                        "The saved position of a packed stream cannot be used: its documents now give other "
                        "tokens. Use the same tokenizer and vocabulary, or give the stream another name= to "
                        "start it from its beginning."
                    )
                size = max(min(max(row // 16, 4), CHUNK_TOKENS // length), 1) * length
                for low in range(max(start - row, 0) * length, used, size):
                    at, own = _holder(begins, low), tokens[low : min(low + size, used)]
                    inner = marks[bisect_right(marks, document + at, key=_first) - 1][1]
                    checksum = zlib.crc32(own[:length].data)
                    mark = _Mark(row + low // length, document + at, low - int(begins[at]), checksum, inner)
                    within = begins[begins.searchsorted(low) : begins.searchsorted(low + len(own))]
                    yield Chunk(_rows(own, within - low, length), mark.row, list(mark))
                at = _holder(begins, used)
                tokens, begins = tokens[used:], begins[at:] - used
                row, document = row + used // length, document + at
                del marks[: bisect_right(marks, document, key=_first) - 1]

    def _groups(self, chunks: Chunks) -> Iterator[Chunk]:
        """The documents in groups that grow, so that little is tokenised ahead of what training has taken."""
        least, most = GROUP_SIZES
        most, done = most // self.sources[0].hosted, 0
        for table, row, bookmark in chunks:
            ends, first = np.cumsum(self.encoder.sizes(table.column(0)) + 1), 0
            while first < len(ends):
                before = int(ends[first - 1]) if first else 0
                stop = max(int(ends.searchsorted(before + max(least, min(done // 8, most)))), first + 1)
                yield Chunk(table.slice(first, stop - first), row + first, bookmark)
                done, first = done + int(ends[stop - 1]) - before, stop


def _first(mark: tuple[int, Bookmark]) -> int:
    return mark[0]


def _holder(begins: Ids, token: int) -> int:
    return int(begins.searchsorted(token, "right")) - 1


def _rows(tokens: Ids, begins: Ids, length: int) -> pa.Table:
    labels = tokens.copy()
    labels[begins] = NO_LABEL
    cuts = np.sort(np.concatenate([begins, np.arange(0, len(tokens) + 1, length)]))
    positions = np.arange(len(tokens), dtype=np.int64)
    positions -= np.repeat(cuts[:-1], cuts[1:] - cuts[:-1])
    columns = [pa.FixedSizeListArray.from_arrays(values, length) for values in (tokens, labels, positions)]
    return pa.Table.from_arrays(columns, ["input_ids", "labels", "position_ids"])
