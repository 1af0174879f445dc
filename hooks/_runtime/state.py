"""The format of `hooks.state_dict()`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._values.errors import StateError
from .._values.state import plain_copy
from .counters import Progress

FORMAT_VERSION = 1


def pack(progress: Progress, plugins: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "progress": dataclasses.asdict(progress), "plugins": dict(plugins)}


def unpack(state: object) -> tuple[Progress, dict[str, Any]]:
    if not isinstance(state, Mapping) or not {"version", "plugins"} <= state.keys():
        raise StateError(
            "this is not what hooks.state_dict() returned: pass that entry of the checkpoint, not all of it"
        )
    if state["version"] != FORMAT_VERSION:
        raise StateError(
            f"the saved state has format version {state['version']!r}, and this trainhooks reads version "
            f"{FORMAT_VERSION}: upgrade trainhooks"
        )
    saved = state.get("progress")
    kinds = {name: type(value) for name, value in dataclasses.asdict(Progress()).items()}
    if not (
        isinstance(state["plugins"], Mapping)
        and isinstance(saved, Mapping)
        and {name: type(value) for name, value in saved.items()} == kinds
    ):
        raise StateError("the saved state is damaged: resume from another checkpoint")
    return Progress(**saved), plain_copy(state["plugins"], "plugins")
