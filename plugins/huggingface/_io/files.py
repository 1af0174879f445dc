"""One file, local or remote, that any process can open without listing anything."""

from __future__ import annotations

import hashlib
import io
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import pyarrow as pa
from fsspec.core import url_to_fs
from fsspec.spec import AbstractBufferedFile

from trainhooks import get_logger, redact
from trainhooks.streams import naming_errors

from .cache import Cache
from .names import format_of

log = get_logger(__name__)

T = TypeVar("T")

TABLE_BYTES = 4 << 20  # readers cut their tables to about this size
EDGE_BYTES = 64 << 10  # so much of a file's start or end stands for its content


class File(ABC):
    remote = True
    cache: Cache | None = None  # for all that is read
    notes: Cache | None = None  # for what is read again and again, such as a footer
    _stamp: object = None  # such as a time or an ETag, which changes when the file is written
    _tail_checksum: int | None = None
    _tail_note: str | None = None  # its key in the notes

    def __init__(self, name: str, size: int | None = None) -> None:
        self.name = name  # safe to show
        self.format = format_of(name)
        self._size = size

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = self._measure()
        return self._size

    @property
    def key(self) -> str:
        """Stands for this version of the file in a cache."""
        if self._tail_checksum is None:
            self.tail()
        return digest(self.name, self.size, self._tail_checksum, self._stamp)

    @abstractmethod
    def _measure(self) -> int: ...

    @abstractmethod
    def _read(self, start: int, stop: int) -> tuple[bytes, object]:
        """These bytes, and the file's stamp when they were read."""

    def fetch(self, start: int, stop: int) -> bytes:
        """These bytes, as far as the file reaches."""
        stop = min(stop, self.size)
        if self.cache is None or start >= stop:
            return self._checked_read(start, stop)
        return self.cache.read(self.key, start, stop, self.size, self._checked_read)

    def tail(self) -> bytes:
        content = self._checked_read(max(self.size - EDGE_BYTES, 0), self.size)
        self._tail_checksum = zlib.crc32(content)
        return content

    def note_tail(self, tail: bytes) -> None:
        """The tail is much of a small file, and is not to be fetched again with the rest."""
        if self.notes and self.size <= TABLE_BYTES:
            self._tail_note = digest(self.key, "end")
            self.notes.once(self._tail_note, lambda: self.size.to_bytes(8) + tail)

    def _checked_read(self, start: int, stop: int) -> bytes:
        if start >= stop:
            return b""
        border = max(self.size - EDGE_BYTES, start + 64)  # some is fetched, or a change would not show
        noted = self.notes.get(self._tail_note) if self.notes and self._tail_note and border < stop else None
        content, stamp = self._read(start, border if noted else stop)
        self._check_stamp(stamp)
        return content + noted[border - self.size :][: stop - border] if noted else content

    def for_scanning(self) -> File:
        """The file for the look that each rank takes in `read_dataset`."""
        return self

    def open(self) -> Any:
        """A seekable binary file without a buffer."""
        return RangeReader(self.fetch, self.size)

    def buffered(self, size: int = TABLE_BYTES) -> Any:
        """A seekable binary file that holds no descriptor, so that a mix may have any number open."""
        return io.BufferedReader(RangeReader(self.fetch, self.size), size if self.remote else EDGE_BYTES)

    def refuse_pointer(self, start: bytes) -> None:
        if start.startswith(b"version https://git-lfs"):
            raise ValueError(f"{self.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")

    def _check_size(self, size: int) -> None:
        if size != self.size:
            raise OSError(f"{self.name} changed after read_dataset: {self.size} bytes then, {size} now.")

    def _check_stamp(self, stamp: object) -> None:
        """A touch, a copy on another machine or a mirror has another stamp too, so the content decides."""
        if self._stamp not in (None, stamp):
            tail, _ = self._read(max(self.size - EDGE_BYTES, 0), self.size)
            if zlib.crc32(tail) != self._tail_checksum:
                raise OSError(f"{self.name} changed after read_dataset, though not in size.")
            log.warning("the file was written again; its size and its end are the same", file=self.name)
        self._stamp = stamp


class LocalFile(File):
    """Its name is an absolute path, since a worker has another working directory."""

    remote = False

    def _measure(self) -> int:
        return os.stat(self.name).st_size

    def _read(self, start: int, stop: int) -> tuple[bytes, object]:
        file, stamp = self._opened(open)
        with file:
            file.seek(start)
            return file.read(stop - start), stamp

    def fetch(self, start: int, stop: int) -> bytes:
        if self._tail_checksum is None:
            if start == 0 and stop >= self.size:  # such as an image: one read cannot mix two versions
                return self._read(0, self.size)[0]
            self.tail()  # to know the file by, should it be touched
        return super().fetch(start, stop)

    def open(self) -> Any:
        file, stamp = self._opened(pa.OSFile)
        self._check_stamp(stamp)
        return file

    def _opened(self, opener: Callable[[str, str], Any]) -> tuple[Any, object]:
        try:
            file = opener(self.name, "rb")
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.name} does not exist. On a cluster, a local path must lead to the same file on "
                "every machine."
            ) from None
        found = os.stat(self.name)  # after opening, so that it cannot vouch for a newer file
        self._check_size(found.st_size)
        return file, (found.st_ino, found.st_mtime_ns)


class StoredFile(File):
    """A file in a store that fsspec reaches, such as S3 or a zip. The store's own client does the retrying.

    `connect` makes the store's filesystem. Files with the same `connect` share one in each process.
    """

    def __init__(self, connect: Callable[[], Any], path: str, name: str, size: int | None = None) -> None:
        super().__init__(name, size)
        self._connect = connect
        self._path = path

    def _measure(self) -> int:
        return int(connected(self._connect, os.getpid()).size(self._path))

    def _read(self, start: int, stop: int) -> tuple[bytes, object]:
        store = connected(self._connect, os.getpid())
        content = bytes(store.cat_file(self._path, start=start, end=stop))
        store.invalidate_cache(self._path)
        found = store.info(self._path)
        self._check_size(found["size"])
        stamps = (str(found[name]) for name in ("ETag", "etag", "mtime", "created", "CRC") if name in found)
        return content, next(stamps, None)

    def buffered(self, size: int = TABLE_BYTES) -> Any:
        store = connected(self._connect, os.getpid())
        # Each range of a zip's member would be unpacked from the member's start.
        return (
            store.open(self._path) if store.protocol == "zip" and not self.cache else super().buffered(size)
        )


def store_of(url: str, storage_options: Mapping[str, Any]) -> Any:
    return url_to_fs(url, **storage_options)[0]


@lru_cache(maxsize=64)
def connected(connect: Callable[[], Any], process: int) -> Any:
    """One for each process: to open a zip is to read its whole index, and a fork must not share it."""
    return connect()


class RangeReader(AbstractBufferedFile):  # type: ignore[misc]
    """A binary file over a function that gives the bytes from a start to a stop."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch_range = fetch
        super().__init__(fs=None, path="", cache_type="none", size=size)


def look_at(files: Sequence[File], look: Callable[[File], T], threads: int) -> list[T]:
    """`map` on threads. It raises the first file's error, without waiting for work not yet begun."""

    def named(file: File) -> T:
        with naming_errors(file.name):
            return look(file)

    with ThreadPoolExecutor(threads) as pool:
        return list((pool.map if threads > 1 else map)(named, files))


def reader_threads(files: Sequence[File]) -> int:
    # Remote reads mostly wait, so their number does not follow the cores.
    return 8 if any(file.remote for file in files) else min(os.cpu_count() or 1, 8)


def digest(*parts: object) -> str:
    return digest_text(repr(parts))


def digest_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def safe_name(location: str) -> str:
    """A location without the password or the signature that a URL may hold."""
    if "://" not in location or "::" in location:
        return redact(location)
    parts = urlsplit(location)
    return redact(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
