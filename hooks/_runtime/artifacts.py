"""Writes each logged image, text, table or file once, and announces it when it exists.

pathlib, shutil and the encoders are imported at their first use, to keep `import trainhooks` quick.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._loading.discovery import require_extra
from .._values.logging import get_logger
from ..specs import ArtifactKind
from .queue import EventQueue, check_stage

if TYPE_CHECKING:
    from pathlib import Path

_SUFFIXES = {"image": ".png", "text": ".txt", "table": ".json"}

log = get_logger("trainhooks")


class LogsArtifacts:
    """Without a `stage`, an artifact belongs to the stage in progress. With no listener, nothing is done."""

    def log_image(self, name: str, image: Any, stage: str | None = None) -> None:
        """Log a tensor, an array or a PIL image, a batch of them, a matplotlib figure, or an image file."""
        self._log_artifact("image", name, image, stage)

    def log_text(self, name: str, text: str, stage: str | None = None) -> None:
        """Log a text of any length."""
        self._log_artifact("text", name, text, stage)

    def log_table(self, name: str, rows: Any, stage: str | None = None) -> None:
        """Log a list of records, a mapping of columns, or a DataFrame."""
        self._log_artifact("table", name, rows, stage)

    def log_file(self, name: str, path: str | os.PathLike[str], stage: str | None = None) -> None:
        """Log a copy of a file."""
        self._log_artifact("file", name, path, stage)

    def _log_artifact(self, kind: ArtifactKind, name: str, value: Any, stage: str | None) -> None:
        raise NotImplementedError


def store_artifact(
    queue: EventQueue, kind: ArtifactKind, name: str, value: Any, stage: str, iteration: int
) -> None:
    check_stage(stage)
    if not isinstance(name, str) or not name:
        raise TypeError(f"an artifact's name must be text like 'samples', not {type(name).__name__}")
    listeners = queue.dispatcher.plugins_of("on_artifact")
    if not listeners or not queue.accepts_notes():
        return
    import shutil
    from pathlib import Path

    offered = (getattr(plugin, "artifact_directory", None) for plugin in listeners)
    home = next(filter(None, offered), ".trainhooks/artifacts")
    folder = Path(os.path.abspath(home), f"{iteration}-{os.urandom(6).hex()}")
    write: Callable[[Any, Path], object]
    if kind == "file" or (kind == "image" and isinstance(value, str | os.PathLike)):
        if not stat.S_ISREG(os.stat(os.fspath(value)).st_mode):
            raise ValueError(f"{value} is a folder, a pipe or a device: log an ordinary file")
        path = folder / Path(value).name
        write = shutil.copyfile  # now, however large: later the file may hold something else
    else:
        stem = re.sub(r"[^\w-]+", "_", name)[:50]
        path = folder / f"{stem}{_SUFFIXES[kind]}"
        write = _writer_of(kind)
    try:
        folder.mkdir(parents=True)
        write(value, path)
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if not isinstance(error, OSError):
            raise
        log.error("artifact not saved; training goes on", artifact=name, reason=str(error))
    else:
        queue.post("on_artifact", name, kind, str(path), stage)


def _writer_of(kind: str) -> Callable[[Any, Path], None]:
    if kind == "image":
        require_extra("images", "PIL", "numpy")
        from .._values.images import write_image

        return write_image
    from .._values.tables import write_table

    return write_table if kind == "table" else _write_text


def _write_text(text: object, path: Path) -> None:
    if not isinstance(text, str):
        raise TypeError(f"log_text takes text, not {type(text).__name__}")
    path.write_bytes(text.encode(errors="backslashreplace"))
