"""An artifact's way into the folder beside a journal, and back out of it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ..support import replacing


def place(source: Path, target: Path) -> None:
    """Link `source` at `target`, or copy it where there are no such links."""
    if target.exists():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        with replacing(target) as draft:
            shutil.copyfile(source, draft)


def resolve(journal: str, stored: str) -> str:
    """An artifact's whole path. `ValueError` if that, or a link in it, leads out of the journal's folder."""
    folder = Path(os.path.realpath(journal)).parent
    path = Path(os.path.realpath(folder / stored))
    if folder not in path.parents:
        raise ValueError("its 'path' leads out of the journal's folder")
    return str(path)
