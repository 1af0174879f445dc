"""An artifact's way into the folder beside a journal, and back out of it."""

from __future__ import annotations

import os
import shutil
import threading
from pathlib import Path

from .._values.logging import get_logger

# Ends the name of a copy that is still being made.
PARTIAL = ".partial"

log = get_logger("trainhooks")


def place(source: Path, target: Path) -> threading.Thread | None:
    """Link `source` at `target`. Where there are no such links, return the thread that copies it."""
    if target.exists():
        return None
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        partial = Path(f"{target}{PARTIAL}")
        partial.touch()
        copy = threading.Thread(target=_copy, args=(source, partial, target), name="trainhooks-copy")
        copy.start()
        return copy
    return None


def _copy(source: Path, partial: Path, target: Path) -> None:
    try:
        shutil.copyfile(source, partial)
        partial.replace(target)
    except OSError as error:
        partial.unlink(missing_ok=True)
        log.error("artifact not copied beside a journal", artifact=str(source), reason=str(error))


def resolve(journal: str, stored: str) -> str:
    """An artifact's whole path. `ValueError` if that, or a link in it, leads out of the journal's folder."""
    folder = Path(os.path.realpath(journal)).parent
    path = Path(os.path.realpath(folder / stored))
    if folder not in path.parents:
        raise ValueError("its 'path' leads out of the journal's folder")
    return str(path)
