"""Where a stream stands, and the plain data that this is saved as."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from trainhooks import StateError

VERSION = 1
PYTHON = "{}.{}".format(*sys.version_info)
LANES = 16  # of a shuffle, unless the position says otherwise

Bookmark = Any  # a step's own state, as plain data. That of a step over other steps holds theirs.
Span = tuple[int, int]
Doubt = Literal["unconfirmed", "unknown"]


@dataclass(frozen=True)
class Signature:
    """Everything that decides a stream's batches, apart from the pass and the number of ranks."""

    name: str
    data: str
    settings: Mapping[str, Any]
    code: str = ""  # of the sources, as compiled by `python`
    python: str = PYTHON

    def differences(self, saved: Signature) -> list[str]:
        """Why a position that was saved under the other signature does not hold under this one."""
        # A position counts rows, and says what the default window was.
        free = {"batch_size", *(["shuffle_window"] if self.settings.get("shuffle_window") is None else [])}
        found = [
            f"{option} was {saved.settings.get(option)!r} and is now {self.settings.get(option)!r}"
            for option in {**self.settings, **saved.settings}
            if option not in free and saved.settings.get(option) != self.settings.get(option)
        ]
        is_same = saved.data == self.data and (saved.python != self.python or saved.code == self.code)
        # Where a position has no `code`, its `data` may stand for both.
        if not is_same and (saved.code or saved.data != self.code):
            found.append("the data is not the same (other files, content or transforms)")
        return found


class Order(NamedTuple):
    """How a source is shuffled. A job keeps the one that it began with."""

    window: int
    lanes: int


class Position(NamedTuple):
    """A place in one pass over the data. It is the same on every rank, but for the bookmarks in `shares`.

    Rows are numbered in the order of the pass, which does not depend on the number of ranks.
    """

    pass_index: int = 0
    finished: bool = False
    batches: int = 0  # taken by each rank in this pass
    ranks: int = 0  # virtual ones
    orders: tuple[Order | None, ...] = ()  # one for each source
    # With known row counts: the rows that the ranks were sharing out when they had taken `shared_at`,
    # and the rows that they have taken together in each step since.
    spans: tuple[Span, ...] | None = None
    shared_at: int = 0
    step_rows: int = 0
    # With unknown row counts: the next row, and the state in which the stream's steps reach it.
    row: int = 0
    bookmark: Bookmark = None
    # Without end: for each virtual rank, its bookmark and the rows that it had given by then.
    shares: tuple[tuple[int, Bookmark], ...] = ()


def dealt(rows: int, index: int, count: int) -> int:
    """How many of the rows go to one of `count` ranks, if they are dealt like cards."""
    return (rows - index + count - 1) // count


class Progress(NamedTuple):
    """How far training has come through one stream."""

    signature: Signature
    position: Position
    epoch: int  # the training epoch of the last finished batch
    spans_epochs: bool  # whether a later epoch goes on with this pass, if it is unfinished
    pace: int | None  # the batches that a step takes, if that is established
    doubt: Doubt | None
    fills: bool  # whether a prefetcher has been seen to fill up over several steps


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


def refusal(name: str, reason: str, fix: str = "Resume from another checkpoint") -> StateError:
    return StateError(
        f"The saved position of stream {name!r} cannot be used: {reason}. {fix}, or give this stream "
        "another name= to start it from its beginning."
    )


def digest(*parts: object) -> str:
    """A hash of plain data that every Python version agrees on, whichever characters it can print."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StateError(f"The saved stream state is damaged ({error!r}). Use another checkpoint.") from error


def _dump_one(progress: Progress) -> dict[str, Any]:
    at = progress.position
    optional = {
        "orders": [order and list(order) for order in at.orders],
        "step_rows": at.step_rows,
        "shares": [[row, deepcopy(bookmark)] for row, bookmark in at.shares],
        "fills": progress.fills,
        "code": progress.signature.code and [progress.signature.code, progress.signature.python],
    }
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
        **{key: value for key, value in optional.items() if value},
    }


def _load_one(name: str, saved: Mapping[str, Any]) -> Progress:
    pace, doubt = saved.get("pace"), saved.get("doubt")
    if doubt not in (None, *get_args(Doubt)):
        raise ValueError(f"{doubt!r} is not a doubt")
    settings, ranks = dict(saved["settings"]), as_count(saved["ranks"])
    window = settings.get("shuffle_window")
    orders = saved.get("orders", [window and (window, LANES)])
    position = Position(
        pass_index=as_count(saved["pass"]),
        finished=bool(saved["finished"]),
        batches=as_count(saved["batches"]),
        ranks=ranks,
        orders=tuple(order and Order(*map(as_count, order)) for order in orders),
        spans=None if saved["spans"] is None else as_pairs(saved["spans"]),
        shared_at=as_count(saved["shared_at"]),
        step_rows=as_count(saved.get("step_rows", settings["batch_size"] * ranks)),
        row=as_count(saved["row"]),
        bookmark=saved["bookmark"],
        shares=tuple((as_count(row), bookmark) for row, bookmark in saved.get("shares", ())),
    )
    if len(position.shares) not in (0, ranks):
        raise ValueError("a virtual rank has no bookmark")
    signature = Signature(name, saved["data"], settings, *map(str, saved.get("code", ())))
    epoch, spans_epochs = as_count(saved["epoch"]), bool(saved["spans_epochs"])
    return Progress(
        signature, position, epoch, spans_epochs, pace and as_count(pace), doubt, bool(saved.get("fills"))
    )


def as_pairs(values: Any) -> tuple[tuple[int, int], ...]:
    return tuple((as_count(first), as_count(second)) for first, second in values)


def as_count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value
