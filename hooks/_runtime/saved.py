"""The format of `hooks.state_dict()`.

`torch.distributed.checkpoint` loads only the keys that a fresh state has, and takes each from any rank that
has it. So the keys are fixed, and whatever varies lies in a tuple, which it stores whole.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._values.errors import StateError
from .._values.state import plain_copy
from ..support import version_of

FORMAT_VERSION = 2
_COUNTERS = {"iteration": int, "epoch": int, "epoch_start_iteration": int, "epoch_finished": bool}


class Job(NamedTuple):
    """The job that some training belongs to, and its latest fit."""

    job_id: str
    run_id: str
    name: str | None


class RankPart(NamedTuple):
    """What only one rank knows."""

    rank: int
    place: Any  # its generators, and where its data stands: see `Bookmark`
    plugins: Any = ()  # the states of those with `per_rank`


class Standing(NamedTuple):
    """Where a checkpoint stands: at the last update, or at an epoch's end."""

    iteration: int = 0
    epoch: int = 0
    epoch_start_iteration: int = 0
    epoch_finished: bool = True
    step: int | None = None
    job: Job | None = None
    note: Any = None  # the adapter's own
    ranks: tuple[RankPart, ...] = ()

    @property
    def batches_done(self) -> int:
        """The finished batches of its epoch."""
        return self.iteration - self.epoch_start_iteration


class _ByName(tuple[tuple[str, Any], ...]):
    """Pairs of a name and a state. It reads as a dict does, and comes back from a file as one."""

    def __getitem__(self, name: Any) -> Any:
        return dict(iter(self))[name]

    def __contains__(self, name: object) -> bool:
        return name in dict(iter(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping | _ByName) and dict(self) == dict(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        # The one mapping class that `torch.load(weights_only=True)` will call.
        return OrderedDict, (), None, None, iter(self)

    def __deepcopy__(self, memo: object) -> _ByName:
        return _ByName(plain_copy(dict(self), "plugins").items())


def pack(
    standing: Standing, plugins: Mapping[str, Any], rank_0_only: Mapping[str, Any] | None
) -> dict[str, Any]:
    """`rank_0_only` repeats the states that no other rank has, under a key that no other rank has."""
    from .resume.encoding import encode

    return {
        "version": FORMAT_VERSION,
        "progress": {name: getattr(standing, name) for name in _COUNTERS},
        "step": standing.step,
        "job": standing.job and tuple(standing.job),
        "note": standing.note,
        "ranks": tuple((part.rank, encode(part.place), dict(part.plugins)) for part in standing.ranks),
        "plugins": _ByName(plugins.items()),
        **({} if rank_0_only is None else {"rank_0_only": _ByName(rank_0_only.items())}),
    }


def unpack(state: object) -> tuple[Standing, dict[str, Any]]:
    """The standing, and each plugin's state."""
    from .resume.encoding import decode

    if not isinstance(state, Mapping) or not {"version", "plugins"} <= state.keys():
        raise StateError(
            "this is not what hooks.state_dict() returned: pass that entry of the checkpoint, not all of it"
        )
    version = version_of(state, FORMAT_VERSION, "the hooks")
    try:
        state = _upgrade(state, version)
        progress = state["progress"]
        if not all(isinstance(progress[name], kind) for name, kind in _COUNTERS.items()):
            raise TypeError("a counter is not a number")
        standing = Standing(
            **progress,
            step=None if state["step"] is None else int(state["step"]),
            job=state["job"] and Job(*state["job"]),
            note=state["note"],
            ranks=tuple(RankPart(rank, decode(place), dict(own)) for rank, place, own in state["ranks"]),
        )
        plugins = {**dict(state["plugins"]), **dict(state.get("rank_0_only", ()))}
    except (KeyError, TypeError, ValueError) as error:
        raise StateError("the saved state is damaged: resume from another checkpoint") from error
    return standing, plain_copy(plugins, "plugins")


def _upgrade(state: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    if version == 1:
        job = state.get("lineage") and Job(**state["lineage"])
        return {"step": None, **state, "job": job, "note": None, "ranks": ()}
    return state
