"""What a trainer and its evaluators share."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from trainhooks import Hooks, Loop

from .._parts import name_found_parts
from . import _monai as monai


@dataclasses.dataclass
class Given:
    """The user's arguments to `attach`."""

    output_transform: Callable[[Any], Any] | None = None
    model: Any = None
    optimizers: Any = None
    scaler: Any = None
    checkpoint: Any = None


class Link:
    """Between runs it holds no engine."""

    def __init__(self, hooks: Hooks) -> None:
        self.hooks, self.given = hooks, Given()
        self.stages: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self.paused = self.paused_in_epoch = False

    def name_parts(self, loop: Loop, engine: Any) -> None:
        given, run = self.given, loop.run
        name_found_parts(loop, *monai.parts_of(engine))
        model = run.model if given.model is None else given.model
        loop.name_parts(model, given.optimizers or run.optimizers, given.scaler or run.scaler)

    def __reduce__(self) -> tuple[Any, ...]:
        return Link, (self.hooks,), {"given": self.given}
