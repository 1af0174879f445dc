"""How `trainhooks run` and its command's processes on one machine hear of each other: by files and locks."""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path
from typing import IO, Literal

Note = Literal[
    "attached",  # a run has started
    "unresumable",  # a fit has started that `--checkpoints` cannot resume
    "stop",  # every fit is to save and stop
]
Lock = Literal[
    "supervisor",  # held by `trainhooks run`
    "fit",  # shared by the processes that are in a fit
    "script",  # shared by the processes of one script, from its first fit on
    "scripts",  # held while the scripts are counted
]


class Notes:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def __contains__(self, note: Note) -> bool:
        return (self.folder / note).exists()

    def add(self, note: Note) -> None:
        with contextlib.suppress(FileNotFoundError):  # on another machine, or after the command's end
            (self.folder / note).touch()

    def hold(self, name: Lock, *, shared: bool = False) -> IO[str]:
        """Waits for the lock, and holds it until the file that is returned is closed."""
        return locked(self.folder / name, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)

    def is_held(self, name: Lock) -> bool:
        """Whether another process holds it. Asking drops a hold of this process's own."""
        # Two processes that ask after the supervisor at the same moment must not take each other for it.
        kind = fcntl.LOCK_SH if name == "supervisor" else fcntl.LOCK_EX
        try:
            locked(self.folder / name, kind | fcntl.LOCK_NB).close()
        except (BlockingIOError, PermissionError):
            return True
        return False


def locked(path: str | os.PathLike[str], how: int) -> IO[str]:
    """A POSIX lock. Unlike `filelock`'s, it can be shared, and a forked loader worker does not inherit it."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(open(path, "a+"))
        fcntl.lockf(file, how)
        on_failure.pop_all()
    return file
