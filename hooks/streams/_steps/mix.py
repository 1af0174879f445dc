"""The step that draws rows from several others by weight, without end."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._state import Bookmark, Signature, Weights, as_count, digest, refusal, refusing_damage
from .._tables import concat, take_rows
from .source import SourceRows
from .step import Chunk, Chunks, Cursor, Step, Tally

CHUNK_ROWS = 1024

Indices = np.typing.NDArray[np.int64]


class _Mark(NamedTuple):
    """Where one part stands. A mix's bookmark is a list of these."""

    pass_index: int = 0
    earlier: int = 0  # the rows of its earlier passes
    row: int = 0  # in this pass
    inner: Bookmark = None  # leads to that row


@dataclass(frozen=True)
class Mix:
    name: str
    parts: Mapping[str, Step[SourceRows] | None]  # by name; None for one that was taken out at a resume
    phases: Sequence[tuple[int, Weights]]  # from a row on, the parts' weights, which add up to 1
    seed: int
    unused: Mapping[str, Step[SourceRows]]  # given with a weight of 0

    endless = True

    @cached_property
    def signature(self) -> Signature:
        parts = {name: part.signature for name, part in self.parts.items() if part}
        settings = {"weights": list(self.phases[-1][1]), "seed": self.seed}
        for at, part in enumerate(parts.values()):
            settings |= {f"streams[{at}].{name}": value for name, value in part.settings.items()}
        data = digest(*(part.data for part in parts.values()))
        former = digest(*(part.former_data for part in parts.values()))
        code = " ".join(part.code for part in parts.values() if part.code)
        parts |= {name: part.signature for name, part in self.unused.items()}
        # Only the outermost mix may change.
        parts = {name: replace(part, parts={}) for name, part in parts.items()}
        return Signature(self.name, data, settings, code, former_data=former, parts=parts)

    @property
    def sources(self) -> list[SourceRows]:
        return [source for part in self.parts.values() if part for source in part.sources]

    def over(self, sources: Iterator[SourceRows]) -> "Mix":
        return replace(self, parts={name: part and part.over(sources) for name, part in self.parts.items()})

    def read(self, pass_index: int, start: int = 0, bookmark: Bookmark = None) -> Chunks:
        marks = self._marks(bookmark)
        with ExitStack() as stack:
            cursors = [
                stack.enter_context(closing(Cursor(self._passes(name, taken, mark))))
                for name, taken, mark in zip(self.parts, self._taken(start), marks, strict=True)
            ]
            while True:
                turns = self.turns(start, start + CHUNK_ROWS)
                while len(turns):
                    # Only rows that are at hand, so that a chunk is never larger than its parts' chunks.
                    places = {at: np.flatnonzero(turns == at) for at in np.unique(turns).tolist()}
                    beyond = [own[cursors[at].ready() :] for at, own in places.items()]
                    size = int(min((own[0] for own in beyond if len(own)), default=len(turns)))
                    slices = []
                    for at, own in places.items():
                        marks[at] = cursors[at].bookmark()
                        slices += cursors[at].take(int(own.searchsorted(size)))
                    order = np.argsort(np.argsort(turns[:size], kind="stable"))
                    yield Chunk(take_rows(concat(slices), order), start, marks.copy())
                    start += size
                    turns = turns[size:]

    def tally(self, pass_index: int, row: int, bookmark: Bookmark, shares: int) -> list[Tally]:
        tallies: list[Tally] = []
        for part, taken, mark in zip(
            self.parts.values(), self._taken(row), self._marks(bookmark), strict=True
        ):
            if isinstance(part, SourceRows) and part.rows:
                tallies.append((taken, taken * shares / part.rows))
            elif part:
                found = part.tally(mark.pass_index, taken - mark.earlier, mark.inner, shares)
                tallies += found if part.endless else [(taken, found[0][1])]
        return tallies

    def turns(self, start: int, stop: int) -> Indices:
        """Whose turn each of these rows is. It ends early where the weights change."""
        phase = bisect_right(self.phases, start, key=lambda phase: phase[0])
        first, weights = self.phases[phase - 1]
        stop = min([stop, *(row for row, _ in self.phases[phase:])])
        return self._schedule(weights, start - first, stop - first)[1]

    def _taken(self, row: int) -> list[int]:
        """The rows that each part has given before `row`."""
        ends = [min(first, row) for first, _ in self.phases[1:]] + [row]
        taken = [
            self._schedule(weights, end - first, end - first)[0]
            for (first, weights), end in zip(self.phases, ends, strict=True)
            if first <= row
        ]
        return list(np.sum(taken, axis=0).tolist())

    def _schedule(self, weights: Weights, start: int, stop: int) -> tuple[Indices, Indices]:
        """Under these weights, the rows that each part gives before `start`, and the turns up to `stop`.

        A part's row k is due at a random time between k / weight and (k + 1) / weight, and rows go in
        the order of their times. So the shares are exact wherever they come to whole numbers of rows.
        """
        shares = np.zeros(len(self.parts))
        shares[: len(weights)] = [weight or 0 for weight in weights]
        slack = len(shares) + 1
        firsts = (max(start - slack, 0) * shares).astype(np.int64)
        counts = ((stop + slack) * shares).astype(np.int64) + (shares > 0) - firsts
        owners = np.repeat(np.arange(len(shares)), counts)
        rows = (np.arange(len(owners)) + (firsts + counts - counts.cumsum())[owners]).astype(np.uint64)
        turns = owners[np.argsort((rows + _jitter(rows, self._keys[owners])) / shares[owners], kind="stable")]
        first = start - firsts.sum()
        return firsts + np.bincount(turns[:first], minlength=len(shares)), turns[first : first + stop - start]

    @cached_property
    def _keys(self) -> np.typing.NDArray[np.uint64]:
        share = self.sources[0].share
        return np.array(
            [int(digest(self.seed, share, at)[:16], 16) for at in range(len(self.parts))], np.uint64
        )

    def _marks(self, bookmark: Bookmark) -> list[_Mark]:
        with refusing_damage():
            marks = [_Mark._make([*map(as_count, mark[:3]), mark[3]]) for mark in bookmark or ()]
        return marks + [_Mark()] * (len(self.parts) - len(marks))

    def _passes(self, name: str, start: int, mark: _Mark) -> Chunks:
        """A part's passes, one after another, from a row that is counted through all of them."""
        part = self.parts[name]
        if part is None:
            reason = f"it has no recent bookmark of some ranks, and needs {name!r} to find their places"
            raise refusal(self.name, reason, f"Keep {name!r} in the mix for this resume, with a weight of 0")
        empty_passes = 0
        # Each pass reads another share, so there is nothing to find once all have been tried.
        while empty_passes < max(len(part.sources[0].shares), 1):
            # From the bookmark on, and not from `start`, which may lie past the end of this pass.
            end = mark.earlier + mark.row
            with closing(part.read(mark.pass_index, mark.row, mark.inner)) as chunks:
                for chunk in chunks:
                    skip = max(start - end, 0)
                    end += chunk.table.num_rows
                    if end > start:
                        row = chunk.row + skip
                        found = mark._replace(row=row, inner=chunk.bookmark_at(row))
                        yield Chunk(chunk.table.slice(skip), mark.earlier + row, found)
            empty_passes = empty_passes + 1 if end == mark.earlier else 0
            mark = _Mark(mark.pass_index + 1, end)
        raise ValueError(
            f"Stream {part.signature.name!r} has no rows to mix in. Check its files and its filters. If it "
            "is packed, each virtual rank's share of it must fill a row."
        )


def _jitter(
    rows: np.typing.NDArray[np.uint64], keys: np.typing.NDArray[np.uint64]
) -> np.typing.NDArray[np.float64]:
    """A number between 0 and 1 for each row. It is a hash (SplitMix64), so any row can be looked up."""
    mixed = rows * np.uint64(0x9E3779B97F4A7C15) + keys
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return ((mixed >> np.uint64(56)) + 0.5) / 256
