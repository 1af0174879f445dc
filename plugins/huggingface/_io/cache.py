"""Bytes kept in a folder that processes share. Whatever goes wrong there costs a download and no more."""

import os
import shutil
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from trainhooks import get_logger

log = get_logger(__name__)

LAYOUT = "trainhooks-1"  # the format's version. Nothing outside this subfolder is touched
BLOCK_BYTES = 1 << 20
SPARE_BYTES = 1 << 30  # of the disk, left for checkpoints
LOCK_SECONDS = 300


class Cache:
    """Each entry is a file that starts with its checksum, and appears whole or not at all.

    Keys are hexadecimal digests.
    """

    def __init__(self, folder: str | os.PathLike[str], limit: int | None) -> None:
        self._root = Path(folder).expanduser().absolute() / LAYOUT
        self._limit = limit
        self._opened_at = time.time()
        self._full = False

    def get(self, key: str) -> bytes | None:
        """What `once` has kept, if it is still there."""
        return _load(self._root / "entries" / key / "0")

    def once(self, key: str, make: Callable[[], bytes]) -> bytes:
        """The entry. Of the processes that miss it together, one makes it and the others wait."""
        return self._entries(key, range(1), lambda _: [make()])[0]

    def read(self, key: str, start: int, stop: int, size: int, fetch: Callable[[int, int], bytes]) -> bytes:
        """A range of a file. It is kept in blocks, which serve any other range too."""

        def make(blocks: range) -> list[bytes]:
            content = fetch(blocks.start * BLOCK_BYTES, min(blocks.stop * BLOCK_BYTES, size))
            return [content[at : at + BLOCK_BYTES] for at in range(0, len(content), BLOCK_BYTES)]

        first, skip = divmod(start, BLOCK_BYTES)
        blocks = self._entries(key, range(first, -(-stop // BLOCK_BYTES)), make)
        return b"".join(blocks)[skip : skip + stop - start]

    def _entries(self, key: str, numbers: range, make: Callable[[range], Sequence[bytes]]) -> list[bytes]:
        paths = {number: self._root / "entries" / key / str(number) for number in numbers}
        found = {number: _load(path) for number, path in paths.items()}
        if None in found.values():
            with ExitStack() as stack:
                first_missing = next(paths[number] for number in numbers if found[number] is None)
                with suppress(OSError, NotImplementedError):  # without the lock, both processes fetch
                    if not self._full:
                        stack.enter_context(self._lock(str(zlib.crc32(bytes(first_missing)) % 1024)))
                found = {number: found[number] or _load(paths[number]) for number in numbers}
                missing = [number for number in numbers if found[number] is None]
                if missing:
                    span = range(missing[0], missing[-1] + 1)
                    found.update(zip(span, make(span), strict=True))
                # The first comes last, so that others who want this range wait at the same lock.
                for number in reversed(missing):
                    self._keep(paths[number], found[number] or b"")
        return [content or b"" for content in found.values()]

    def _lock(self, name: str) -> FileLock:
        (self._root / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self._root / "locks" / name, timeout=LOCK_SECONDS)

    def _keep(self, path: Path, content: bytes) -> None:
        if self._full:
            return
        entry = zlib.crc32(content, 1).to_bytes(4) + content
        draft = self._root / "draft"  # of one name, so that kills leave no more than one behind
        try:
            with self._lock("writing"), ExitStack() as stack:
                stack.callback(draft.unlink, missing_ok=True)
                self._make_room(len(entry))
                draft.write_bytes(entry)
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.replace(path)
        except (OSError, NotImplementedError) as error:
            self._full = True
            log.warning("the cache takes no more; reading goes on", folder=str(self._root), cause=str(error))

    def _make_room(self, needed: int) -> None:
        """Counts the bytes before they are written, so that a kill leaves the count too high, not too low."""
        tally = self._root / "bytes"
        try:
            used = int(tally.read_bytes())
        except (FileNotFoundError, ValueError):
            used = sum(size for _, size, _ in self._stock())
        if self._limit is not None and used + needed > self._limit:
            used = self._evict(min(self._limit * 9 // 10, self._limit - needed))
            if used + needed > self._limit:
                raise OSError(f"it has reached its limit of {self._limit} bytes")
        disk = shutil.disk_usage(self._root)
        if disk.free - needed < min(SPARE_BYTES, disk.total // 20):
            raise OSError("the disk is nearly full")
        tally.write_text(str(used + needed))

    def _stock(self) -> list[tuple[float, int, Path]]:
        stats = {path: path.stat() for path in self._root.glob("entries/*/*")}
        return sorted((stat.st_mtime, stat.st_size, path) for path, stat in stats.items())

    def _evict(self, target: int) -> int:
        """What this stream has used stays. Else each pass would push out what the next reads first."""
        stock = self._stock()
        used = sum(size for _, size, _ in stock)
        for last_use, size, path in stock:
            if used <= target or last_use >= self._opened_at:
                break
            path.unlink()
            used -= size
            with suppress(OSError):  # unless it is empty
                path.parent.rmdir()
        return used


def _load(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):  # a folder that is read-only still serves
        os.utime(path)
    content = entry[4:]
    return content if entry[:4] == zlib.crc32(content, 1).to_bytes(4) else None
