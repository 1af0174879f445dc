"""`journal`: every event of a run, in a file that survives the process."""

from __future__ import annotations

import os

from trainhooks import JournalWriter

__all__ = ["Journal"]


class Journal(JournalWriter):
    """Writes one JSON Lines file for each run, for `trainhooks.replay` and the `trainhooks` command.

    Args:
        directory: Where the files go. `path` is the latest one.
    """

    def __init__(self, directory: str | os.PathLike[str] = "journals") -> None:
        super().__init__(directory)
