"""Where a stream stands, and the plain data that this is saved as."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from trainhooks import StateError

VERSION = 1

Span = tuple[int, int]
Doubt = Literal["unconfirmed", "unknown"]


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


class Position(NamedTuple):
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
    # With unknown row counts: the next row, and the state in which the stream's steps reach it.
    row: int = 0
    bookmark: Mapping[str, Any] | None = None

    def next_pass(self) -> Position:
        return Position(self.pass_index + 1)


class Progress(NamedTuple):
    """How far training has come through one stream."""

    signature: Signature
    position: Position
    epoch: int  # the training epoch of the last finished batch
    spans_epochs: bool  # whether a later epoch goes on with this pass, if it is unfinished
    pace: int | None  # the batches that a step takes, if that is established
    doubt: Doubt | None


def dump(streams: Mapping[str, Progress], undecided: Sequence[str]) -> dict[str, Any]:
    state = {"version": VERSION, "streams": {name: _dump_one(one) for name, one in streams.items()}}
    return {**state, "undecided": list(undecided)} if undecided else state


def load(state: Mapping[str, Any]) -> tuple[dict[str, Progress], list[str]]:
    version = state.get("version") if isinstance(state, Mapping) else None
    if version != VERSION:
        raise StateError(
            f"The saved stream state has format version {version!r}, and this trainhooks reads version "
            f"{VERSION}. Resume with the release that wrote it."
        )
    with refusing_damage():
        streams = {name: _load_one(name, one) for name, one in state["streams"].items()}
        return streams, [str(name) for name in state.get("undecided", ())]


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StateError(f"The saved stream state is damaged ({error!r}). Use another checkpoint.") from error


def _dump_one(progress: Progress) -> dict[str, Any]:
    at = progress.position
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
        "bookmark": deepcopy(at.bookmark),
        "pace": progress.pace,
        "doubt": progress.doubt,
    }


def _load_one(name: str, saved: Mapping[str, Any]) -> Progress:
    pace, doubt = saved.get("pace"), saved.get("doubt")
    if doubt not in (None, *get_args(Doubt)):
        raise ValueError(f"{doubt!r} is not a doubt")
    position = Position(
        pass_index=as_count(saved["pass"]),
        finished=bool(saved["finished"]),
        batches=as_count(saved["batches"]),
        ranks=as_count(saved["ranks"]),
        spans=None if saved["spans"] is None else as_pairs(saved["spans"]),
        shared_at=as_count(saved["shared_at"]),
        row=as_count(saved["row"]),
        bookmark=saved["bookmark"] and dict(saved["bookmark"]),
    )
    signature = Signature(name, saved["data"], dict(saved["settings"]))
    epoch, spans_epochs = as_count(saved["epoch"]), bool(saved["spans_epochs"])
    return Progress(signature, position, epoch, spans_epochs, pace and as_count(pace), doubt)


def as_pairs(values: Any) -> tuple[tuple[int, int], ...]:
    return tuple((as_count(first), as_count(second)) for first, second in values)


def as_count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value
