"""The base of a source plugin: it makes streams, tells them what training does, and saves their places."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trainhooks import Run, hookimpl

from . import _state
from ._options import StreamOptions
from ._positions.store import PositionStore

if TYPE_CHECKING:
    from ._pieces import Source
    from ._stream import Stream


class SourcePlugin:
    """Subclass it, implement the `read_dataset` hook, and return `self.stream(...)` from there."""

    all_ranks = True

    def __init__(self) -> None:
        self._positions = PositionStore()

    def stream(self, source: Source, options: StreamOptions) -> Stream:
        """A stream of the source's rows, whose position is part of this plugin's state."""
        from ._steps.source import SourceRows
        from ._stream import Stream

        return Stream(SourceRows(source, options), options, self._positions)

    # These go first so that a plugin which saves or reads a stream in the same event sees it counted.
    @hookimpl(tryfirst=True)
    def on_run_start(self, run: Run) -> None:
        self._positions.start_run(run)

    @hookimpl(tryfirst=True)
    def on_epoch_start(self, epoch: int) -> None:
        self._positions.start_epoch(epoch)

    @hookimpl(tryfirst=True)
    def on_iteration_end(self) -> None:
        self._positions.finish_iteration()

    @hookimpl(tryfirst=True)
    def on_batch_start(self, batch: Any) -> None:
        self._positions.start_step(batch)

    @hookimpl(tryfirst=True)
    def on_epoch_end(self) -> None:
        self._positions.end_epoch()

    @hookimpl
    def on_run_end(self) -> None:
        self._positions.end_run()

    def state_dict(self) -> dict[str, Any]:
        return _state.dump(self._positions.save())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._positions.restore(_state.load(state))
