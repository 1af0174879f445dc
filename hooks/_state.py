"""The format of `hooks.state_dict()`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ._errors import StateError
from ._metrics import MAX_DEPTH

FORMAT_VERSION = 1


@dataclasses.dataclass(slots=True)
class Progress:
    """How far training has come."""

    iteration: int = 0
    epoch: int = 0
    epoch_start_iteration: int = 0
    epoch_finished: bool = True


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


def plain_copy(value: Any, where: str, depth: int = 0) -> Any:
    """A deep copy made only of what `torch.load(weights_only=True)` accepts."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if depth >= MAX_DEPTH:
        raise StateError(f"{where} contains itself or is nested deeper than {MAX_DEPTH} levels")
    if isinstance(value, float):  # numpy.float64
        return float(value)
    if isinstance(value, Mapping):
        return {
            plain_copy(key, f"a key of {where}", depth + 1): plain_copy(item, f"{where}[{key!r}]", depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [plain_copy(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    raise StateError(
        f"{where} is of type {type(value).__name__}, but saved state must be plain data: "
        f"None, bool, int, float, str, bytes, and lists, tuples and dicts of them"
    )
