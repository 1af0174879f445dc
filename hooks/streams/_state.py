"""Where a stream stands, and the plain data that this is saved as."""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainhooks import StateError, get_logger
from trainhooks.support import Whole, check_options, version_of

log = get_logger(__name__)

VERSION = 2
PYTHON = "{}.{}".format(*sys.version_info)
LANES = 16  # the most that a shuffle has

Bookmark = Any  # a step's own state, as plain data. That of a step over other steps holds theirs.
Order = Sequence[Whole] | None  # the window and the lanes of a shuffle. A job keeps those that it began with.
Weights = Sequence[float | None]  # of a mix's parts; None for one that was taken out


@dataclass(frozen=True)
class Signature:
    """Everything that decides a stream's batches, apart from the pass and the number of ranks."""

    name: str
    data: str
    settings: Mapping[str, Any]
    code: str = ""  # of the sources, as compiled by `python`
    python: str = PYTHON
    former_data: str = field(default="", compare=False)  # what an earlier release called the same data
    parts: Mapping[str, "Signature"] = field(default_factory=dict, compare=False)  # if it is a mix

    def differences(self, saved: "Signature", saved_parts: "Sequence[Part]" = ()) -> list[str]:
        """Why a position that was saved under the other signature does not hold under this one."""
        # A position counts rows, and says what the default window was and how a mix was weighted.
        free = ["batch_size", *(["weights"] if self.parts else [])]
        if self.settings.get("shuffle_window") is None:
            free.append("shuffle_window")
        found = []
        for name, (data, settings, *code), _ in saved_parts:
            if name in self.parts:
                reasons = self.parts[name].differences(Signature(name, data, settings, *code))
                found += [f"in {name!r}, {reason}" for reason in reasons]
            elif name.startswith("#"):
                found.append("a source without a name has left the mix")
        found += [
            f"{option} was {saved.settings.get(option)!r} and is now {self.settings.get(option)!r}"
            for option in {**self.settings, **saved.settings}
            if option not in free
            and not (saved_parts and option.startswith("streams["))
            and saved.settings.get(option) != self.settings.get(option)
        ]
        is_same = saved.data in (self.data, self.former_data) and (
            saved.python != self.python or saved.code == self.code
        )
        # Where a position has no `code`, its `data` may stand for both.
        if not is_same and not saved_parts and (saved.code or saved.data != self.code):
            found.append("the data is not the same (other files, content or transforms)")
        return found


# A stream that a mix has drawn on: its name, its data, settings, code and Python, and its sources' orders.
Part = tuple[str, Sequence[Any], Sequence[Order]]
# One virtual rank of an endless stream: the rows that it had given, its bookmark by then and, if the mix is
# packed, the document from which each change of the mix holds.
Share = tuple[int, Bookmark, Sequence[int]]


class Position(NamedTuple):
    """A place in one pass over the data. It is the same on every rank, but for the bookmarks in `shares`.

    Rows are numbered in the order of the pass, which does not depend on the number of ranks.
    """

    pass_index: Whole = 0
    ranks: Whole = 0  # virtual ones
    orders: Sequence[Order] = ()  # one for each source
    evens_out: bool = True  # whether the last two steps of a pass share rows that are too few for one
    finished: bool = False
    batches: Whole = 0  # taken by each rank in this pass
    row: Whole = 0  # the rows taken by all ranks
    # With known row counts: the stretches of the pass from which `row` counts, and the rows of a step.
    spans: Sequence[Sequence[Whole]] | None = None
    step_rows: Whole = 0
    # With unknown row counts: the state in which the stream's steps reach `row`.
    bookmark: Bookmark = None
    # Without end: each virtual rank, each stream that was ever mixed in, and the weights from a row on.
    shares: Sequence[Share] = ()
    parts: Sequence[Part] = ()
    mixes: Sequence[tuple[int, Weights]] = ()


_POSITION_KEYS = "pass", *Position._fields[1:]


def dealt(rows: int, index: int, count: int) -> int:
    """How many of the rows go to one of `count` ranks, if they are dealt like cards."""
    return (rows - index + count - 1) // count


class Replay(NamedTuple):
    """The way back to a place that is not known: to go through the user's code again."""

    start: Position  # where that code opened the stream
    steps: int  # since then; 0 if there is no way back
    ranks: int  # real ones
    uneven: bool  # whether those steps have shown that they keep no pace


class Progress(NamedTuple):
    """How far training has come through one stream."""

    signature: Signature
    position: Position  # with a `replay`, only about right
    epoch: int  # the training epoch of the last finished batch
    spans_epochs: bool = False  # whether a later epoch goes on with this pass, if it is unfinished
    replay: Replay | None = None
    # What a resumed run must show for the position to be right: at least so many batches read in each step,
    # and so many more than that in all.
    least_reads: Sequence[int] | None = None


def dump(streams: Mapping[str, Progress]) -> dict[str, Any]:
    saved = {
        name: {
            "data": one.signature.data,
            "settings": one.signature.settings,
            "code": [one.signature.code, one.signature.python],
            **_dump_position(one.position),
            "epoch": one.epoch,
            "spans_epochs": one.spans_epochs,
            "replay": one.replay and [_dump_position(one.replay.start), *one.replay[1:]],
            "least_reads": one.least_reads,
        }
        for name, one in streams.items()
    }
    return {"version": VERSION, "streams": json.loads(json.dumps(saved))}


def _dump_position(at: Position) -> dict[str, Any]:
    return dict(zip(_POSITION_KEYS, at, strict=True))


def load(state: Mapping[str, Any]) -> dict[str, Progress]:
    state = upgrade(state)
    with refusing_damage():
        return {
            name: Progress(
                Signature(name, one["data"], dict(one["settings"]), *one.get("code", ())),
                _load_position(one),
                as_count(one["epoch"]),
                bool(one["spans_epochs"]),
                one["replay"] and Replay(_load_position(one["replay"][0]), *one["replay"][1:]),
                one["least_reads"],
            )
            for name, one in state["streams"].items()
        }


def _load_position(saved: Mapping[str, Any]) -> Position:
    at = Position(*(saved[key] for key in _POSITION_KEYS))
    check_options("a position", Position, at._asdict())
    if len(at.shares) not in (0, at.ranks):
        raise ValueError("a virtual rank has no bookmark")
    return at


def upgrade(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state of any release, in today's format."""
    if version_of(state, VERSION, "the streams") == VERSION:
        return state
    with refusing_damage():
        streams = {name: _from_version_1(old) for name, old in state["streams"].items()}
    if state.get("undecided") or any(one.get("doubt") == "unconfirmed" for one in streams.values()):
        log.warning("an earlier release saved the streams' positions as if each step took one batch")
    return {"version": VERSION, "streams": streams}


def _from_version_1(old: Mapping[str, Any]) -> dict[str, Any]:
    settings = old["settings"]
    step_rows = old.get("step_rows", settings["batch_size"] * old["ranks"])
    new = {
        "orders": [settings.get("shuffle_window") and [settings["shuffle_window"], LANES]],
        **old,
        "evens_out": False,
        "row": old["row"] if old["spans"] is None else (old["batches"] - old["shared_at"]) * step_rows,
        "step_rows": step_rows,
        "shares": [[rows, bookmark, []] for rows, bookmark in old.get("shares", ())],
        "parts": [],
        "mixes": [[0, settings["weights"]]] if "weights" in settings else [],
        "least_reads": None,
    }
    return {**new, "replay": [new, 0, 0, True] if old.get("doubt") == "unknown" else None}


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


def as_count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value
