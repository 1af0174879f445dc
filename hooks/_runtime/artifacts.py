"""Writes each logged image, text, table or file once, and announces it when it exists.

pathlib, shutil and the encoders are imported at their first use, to keep `import trainhooks` quick.
"""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

from .._loading.discovery import require_extra
from .._values.logging import get_logger
from ..specs import ArtifactKind
from .queue import EventQueue, check_stage

if TYPE_CHECKING:
    from pathlib import Path

# A larger file is copied on a thread.
INLINE_BYTES = 4 << 20
_SUFFIXES = {"image": ".png", "text": ".txt", "table": ".json"}

log = get_logger("trainhooks")


class LogsArtifacts:
    """Without a `stage`, an artifact belongs to the stage in progress. With no listener, nothing is done."""

    def log_image(self, name: str, image: Any, stage: str | None = None) -> None:
        """Log a tensor, an array, a PIL image, a matplotlib figure, or the path of an image file."""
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


class ArtifactStore:
    def __init__(self, queue: EventQueue) -> None:
        self._queue = queue
        self._listeners = queue.dispatcher.plugins_of("on_artifact")
        self._copies: list[threading.Thread] = []

    def add(self, kind: ArtifactKind, name: str, value: Any, stage: str, iteration: int) -> None:
        check_stage(stage)
        if not isinstance(name, str) or not name:
            raise TypeError(f"an artifact's name must be text like 'samples', not {type(name).__name__}")
        if not self._listeners or not self._queue.accepts_notes():
            return
        from pathlib import Path

        offered = (getattr(plugin, "artifact_directory", None) for plugin in self._listeners)
        home = next(filter(None, offered), ".trainhooks/artifacts")
        folder = Path(os.path.abspath(home), f"{iteration}-{os.urandom(6).hex()}")
        store = functools.partial(self._store, name, kind, stage)
        if kind == "file" or (kind == "image" and isinstance(value, str | os.PathLike)):
            # Opened now, so that a wrong path is the caller's error, and the file may be deleted.
            source = open(os.fspath(value), "rb")  # noqa: SIM115
            before = os.fstat(source.fileno())
            task = folder / Path(value).name, functools.partial(_copy, source, before)
            if before.st_size <= INLINE_BYTES:
                store(*task)
                return
            copy = threading.Thread(target=store, args=task, name="trainhooks-copy")
            self._copies = [*filter(threading.Thread.is_alive, self._copies), copy]
            copy.start()
        else:
            stem = re.sub(r"[^\w-]+", "_", name)[:50]
            store(folder / f"{stem}{_SUFFIXES[kind]}", functools.partial(_writer_of(kind), value))

    def wait(self) -> None:
        while self._copies:
            self._copies.pop().join()

    def _store(self, name: str, kind: str, stage: str, path: Path, write: Callable[[Path], None]) -> None:
        try:
            path.parent.mkdir(parents=True)
            write(path)
        except BaseException as error:
            import shutil

            shutil.rmtree(path.parent, ignore_errors=True)
            if not isinstance(error, OSError):
                raise
            log.error("artifact not saved; training goes on", artifact=name, reason=str(error))
        else:
            self._queue.post("on_artifact", name, kind, str(path), stage)


def _writer_of(kind: str) -> Callable[[Any, Path], None]:
    from .._values.images import write_image
    from .._values.tables import write_table

    if kind == "image":
        require_extra("images", "PIL", "numpy")
    return {"image": write_image, "table": write_table}.get(kind, _write_text)


def _write_text(text: object, path: Path) -> None:
    if not isinstance(text, str):
        raise TypeError(f"log_text takes text, not {type(text).__name__}")
    path.write_bytes(text.encode(errors="backslashreplace"))


def _copy(source: BinaryIO, before: os.stat_result, path: Path) -> None:
    import shutil

    with source, open(path, "wb") as target:
        shutil.copyfileobj(source, target, 1 << 20)
        after = os.fstat(source.fileno())
    if before.st_size > INLINE_BYTES and (after.st_size, after.st_mtime_ns) != (
        before.st_size,
        before.st_mtime_ns,
    ):
        raise OSError(f"{source.name} was rewritten while it was copied: write the next one to another path")
