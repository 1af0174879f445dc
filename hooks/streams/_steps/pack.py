"""The step that joins documents and cuts them into rows of one length."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .._state import Bookmark, Signature, as_count, refusal, refusing_damage
from .source import SourceRows
from .step import Chunk, Chunks, Step, Tally
from .tokens import Encoder, Ids

NO_LABEL = -100
GROUP_SIZES = 16 << 10, 1 << 20  # the least and the most bytes to tokenise at once
MOST_EMPTY_GROUPS = 1000  # in a row, before an endless stream is taken to have no token at all


class Mark(NamedTuple):
    row: int = 0
    document: int = 0  # the one in which that row starts
    offset: int = 0  # its tokens that earlier rows hold
    checksum: int | None = None  # of the row, to notice a tokenizer that has changed
    inner: Bookmark = None  # leads to that document

    @classmethod
    def of(cls, saved: Bookmark) -> "Mark":
        with refusing_damage():
            row, document, offset, checksum, inner = saved or cls()
            return cls(as_count(row), as_count(document), as_count(offset), checksum, inner)


@dataclass(frozen=True)
class Pack:
    documents: Step[SourceRows]
    encoder: Encoder
    length: int

    @property
    def signature(self) -> Signature:
        inner = self.documents.signature
        return replace(inner, settings={**inner.settings, "length": self.length, **self.encoder.settings})

    @property
    def endless(self) -> bool:
        return self.documents.endless

    @property
    def sources(self) -> list[SourceRows]:
        return self.documents.sources

    def over(self, sources: Iterator[SourceRows]) -> "Pack":
        return replace(self, documents=self.documents.over(sources))

    def tally(self, pass_index: int, row: int, bookmark: Bookmark, shares: int) -> list[Tally]:
        mark = Mark.of(bookmark)
        return self.documents.tally(pass_index, mark.document, mark.inner, shares)

    def read(self, pass_index: int, start: int = 0, bookmark: Bookmark = None) -> Chunks:
        row, document, skip, checksum, inner = Mark.of(bookmark)
        length = self.length
        # What no row holds yet. For `document` and each one after it: where it begins, and its bookmark.
        tokens = labels = begins = np.empty(0, np.int64)
        inners: list[Bookmark] = []
        empty_groups = 0
        with closing(self.documents.read(pass_index, document, inner)) as chunks:
            for table, inner in self._groups(chunks):
                new_tokens, new_labels, starts = self.encoder(table)
                empty_groups = 0 if len(new_tokens) else empty_groups + 1
                if self.endless and empty_groups > MOST_EMPTY_GROUPS:
                    raise ValueError(
                        "The documents of this mix give no token. Check its column and tokenizer."
                    )
                begins = np.concatenate([begins, starts + len(tokens) - skip])
                inners += [inner] * len(starts)
                tokens = np.concatenate([tokens, new_tokens[skip:]])
                labels = np.concatenate([labels, new_labels[skip:]])
                skip = 0
                used = len(tokens) // length * length
                if used:
                    if checksum not in (None, zlib.crc32(tokens[:length].data)):
                        reason = "its documents now give other tokens"
                        raise refusal(self.signature.name, reason, "Use the same tokenizer and vocabulary")
                    checksum = None
                if max(start - row, 0) * length < used:
                    rows = _rows(tokens[:used], labels[:used], begins, length).slice(max(start - row, 0))
                    mark_at = partial(self._mark_at, row, document, tokens, begins, inners)
                    yield Chunk(rows, max(start, row), mark_at)
                finished = _holder(begins, used)
                tokens = tokens[used:]
                labels = labels[used:]
                begins = begins[finished:] - used
                inners = inners[finished:]
                row += used // length
                document += finished

    def _mark_at(
        self, first_row: int, document: int, tokens: Ids, begins: Ids, inners: Sequence[Bookmark], row: int
    ) -> Mark:
        token = (row - first_row) * self.length
        at = _holder(begins, token)
        checksum = zlib.crc32(tokens[token : token + self.length].data)
        return Mark(row, document + at, token - int(begins[at]), checksum, inners[at])

    def _groups(self, chunks: Chunks) -> Iterator[tuple[pa.Table, Bookmark]]:
        """The documents in groups that grow, so that little is tokenised ahead of what training has taken."""
        least, most = GROUP_SIZES
        most = most * len(self.sources) // self.sources[0].readers
        done = 0
        for table, _, bookmark in chunks:
            ends = np.cumsum(np.append(0, self.encoder.sizes(table.column(0)) + 1))
            first = 0
            while first < table.num_rows:
                wanted = ends[first] + max(least, min((most + done) // 4, most))
                stop = max(int(ends.searchsorted(wanted)) - 1, first + 1)
                yield table.slice(first, stop - first), bookmark
                done += int(ends[stop] - ends[first])
                first = stop


def _holder(begins: Ids, token: int) -> int:
    return int(begins.searchsorted(token, "right")) - 1


def _rows(tokens: Ids, labels: Ids, begins: Ids, length: int) -> pa.Table:
    begins = begins[begins.searchsorted(0) : begins.searchsorted(len(tokens))]
    labels[begins] = NO_LABEL
    cuts = np.sort(np.concatenate([begins, np.arange(0, len(tokens) + 1, length)]))
    positions = np.arange(len(tokens), dtype=np.int64)
    positions -= np.repeat(cuts[:-1], cuts[1:] - cuts[:-1])
    columns = [pa.FixedSizeListArray.from_arrays(values, length) for values in (tokens, labels, positions)]
    return pa.Table.from_arrays(columns, ["input_ids", "labels", "position_ids"])
