"""Where a stream stands, and the plain data that this is saved as."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainhooks import StateError

VERSION = 1

Span = tuple[int, int]


@dataclass(frozen=True)
class Signature:
    """Everything that decides a stream's batches, apart from the pass and the number of ranks."""

    name: str
    data: str
    settings: Mapping[str, Any]

    def differences(self, saved: Signature) -> list[str]:
        found = [
            f"{option} was {saved.settings.get(option)!r} and is now {value!r}"
            for option, value in self.settings.items()
            if saved.settings.get(option) != value
        ]
        if saved.data != self.data:
            found.append("the data is not the same (other files, content or transforms)")
        return found


@dataclass(frozen=True)
class Bookmark:
    """How to reach `row` of a pass without reading from its start, where row counts are unknown."""

    row: int
    window: int
    lanes: tuple[tuple[int, int], ...]  # for each lane: pieces finished, rows taken from the next


@dataclass(frozen=True)
class Position:
    """A place in one pass over the data. It is the same on every rank.

    Rows are numbered in the order of the pass, which does not depend on the number of ranks.
    """

    pass_index: int = 0
    finished: bool = False
    batches: int = 0  # taken by each rank in this pass
    ranks: int = 0
    # With known row counts: the rows that the ranks were sharing out when they had taken `shared_at`.
    spans: tuple[Span, ...] | None = None
    shared_at: int = 0
    # With unknown row counts: the next row, and a way to it.
    row: int = 0
    bookmark: Bookmark | None = None

    def next_pass(self) -> Position:
        return Position(self.pass_index + 1)


@dataclass(frozen=True)
class Progress:
    """How far training has come through one stream."""

    signature: Signature
    position: Position
    epoch: int  # the training epoch of the last finished batch
    spans_epochs: bool  # whether a later epoch goes on with this pass, if it is unfinished


def dump(streams: Mapping[str, Progress]) -> dict[str, Any]:
    return {"version": VERSION, "streams": {name: _dump_one(one) for name, one in streams.items()}}


def load(state: Mapping[str, Any]) -> dict[str, Progress]:
    version = state.get("version") if isinstance(state, Mapping) else None
    if version != VERSION:
        raise StateError(
            f"The saved stream state has format version {version!r}, and this trainhooks reads version "
            f"{VERSION}. Resume with the release that wrote it."
        )
    try:
        return {name: _load_one(name, one) for name, one in state["streams"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StateError(f"The saved stream state is damaged ({error!r}). Use another checkpoint.") from error


def _dump_one(progress: Progress) -> dict[str, Any]:
    at, mark = progress.position, progress.position.bookmark
    return {
        "data": progress.signature.data,
        "settings": dict(progress.signature.settings),
        "epoch": progress.epoch,
        "spans_epochs": progress.spans_epochs,
        "pass": at.pass_index,
        "finished": at.finished,
        "batches": at.batches,
        "ranks": at.ranks,
        "spans": None if at.spans is None else [list(span) for span in at.spans],
        "shared_at": at.shared_at,
        "row": at.row,
        "bookmark": mark and {"row": mark.row, "window": mark.window, "lanes": list(map(list, mark.lanes))},
    }


def _load_one(name: str, saved: Mapping[str, Any]) -> Progress:
    mark = saved["bookmark"]
    position = Position(
        pass_index=_count(saved["pass"]),
        finished=bool(saved["finished"]),
        batches=_count(saved["batches"]),
        ranks=_count(saved["ranks"]),
        spans=None if saved["spans"] is None else _pairs(saved["spans"]),
        shared_at=_count(saved["shared_at"]),
        row=_count(saved["row"]),
        bookmark=mark and Bookmark(_count(mark["row"]), _count(mark["window"]), _pairs(mark["lanes"])),
    )
    signature = Signature(name, saved["data"], dict(saved["settings"]))
    return Progress(signature, position, _count(saved["epoch"]), bool(saved["spans_epochs"]))


def _pairs(values: Any) -> tuple[tuple[int, int], ...]:
    return tuple((_count(first), _count(second)) for first, second in values)


def _count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value
