"""The format of `hooks.state_dict()`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._values.errors import StateError
from .._values.state import plain_copy
from .counters import Progress

FORMAT_VERSION = 1
_COUNTERS = {"iteration": int, "epoch": int, "epoch_start_iteration": int, "epoch_finished": bool}


class Lineage(NamedTuple):
    """The job that some training belongs to, and its latest fit."""

    job_id: str
    run_id: str
    name: str | None


def pack(progress: Progress, lineage: Lineage | None, plugins: Mapping[str, Any]) -> dict[str, Any]:
    counters = {name: getattr(progress, name) for name in _COUNTERS}
    optional = {"step": progress.step, "lineage": lineage and lineage._asdict()}
    known = {name: value for name, value in optional.items() if value is not None}
    return {"version": FORMAT_VERSION, "progress": counters, **known, "plugins": dict(plugins)}


def unpack(state: object) -> tuple[Progress, Lineage | None, dict[str, Any]]:
    if not isinstance(state, Mapping) or not {"version", "plugins"} <= state.keys():
        raise StateError(
            "this is not what hooks.state_dict() returned: pass that entry of the checkpoint, not all of it"
        )
    if state["version"] != FORMAT_VERSION:
        raise StateError(
            f"the saved state has format version {state['version']!r}, and this trainhooks reads version "
            f"{FORMAT_VERSION}: upgrade trainhooks"
        )
    saved, step, lineage = state.get("progress"), state.get("step"), state.get("lineage")
    if not (
        isinstance(state["plugins"], Mapping)
        and _has_types(saved, _COUNTERS)
        and isinstance(step, int | None)
        and (lineage is None or _has_types(lineage, {"job_id": str, "run_id": str, "name": str | None}))
    ):
        raise StateError("the saved state is damaged: resume from another checkpoint")
    progress = Progress(**state["progress"], step=step)
    return progress, lineage and Lineage(**lineage), plain_copy(state["plugins"], "plugins")


def _has_types(saved: object, types: Mapping[str, Any]) -> bool:
    is_whole = isinstance(saved, Mapping) and saved.keys() == types.keys()
    return is_whole and all(isinstance(saved[name], kind) for name, kind in types.items())  # type: ignore[index]
