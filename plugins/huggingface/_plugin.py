"""The plugin: answers `read_dataset`, and tells its streams what training has consumed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trainhooks import Run, hookimpl, require_extra

from . import _state
from ._tracker import Tracker

if TYPE_CHECKING:
    from ._stream import Stream


class HuggingFace:
    """Makes `hooks.read_dataset` read Hub datasets, data files and `datasets` objects."""

    all_ranks = True

    def __init__(self) -> None:
        require_extra("huggingface", "datasets", "pyarrow", "charset_normalizer", "cloudpickle")
        self._tracker = Tracker()

    @hookimpl
    def read_dataset(self, source: object, options: Mapping[str, Any]) -> Stream | None:
        from ._options import Options
        from ._sources import opener_for
        from ._stream import Stream

        opener = opener_for(source, options)
        if opener is None:
            return None
        checked = Options.parse(options)
        return Stream(opener(checked), checked, self._tracker)

    # These go first so that a plugin which saves or reads a stream in the same event sees it counted.
    @hookimpl(tryfirst=True)
    def on_run_start(self, run: Run) -> None:
        self._tracker.start_run(run)

    @hookimpl(tryfirst=True)
    def on_epoch_start(self, epoch: int) -> None:
        self._tracker.start_epoch(epoch)

    @hookimpl(tryfirst=True)
    def on_iteration_end(self) -> None:
        self._tracker.finish_batch()

    @hookimpl(tryfirst=True)
    def on_epoch_end(self) -> None:
        self._tracker.end_epoch()

    @hookimpl
    def on_run_end(self) -> None:
        self._tracker.end_run()

    def state_dict(self) -> dict[str, Any]:
        return _state.dump(self._tracker.progress())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._tracker.restore(_state.load(state))
