"""One file, local or remote, that any process can open without listing anything."""

from __future__ import annotations

import hashlib
import io
import lzma
import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

import pyarrow as pa

from trainhooks import get_logger, redact
from trainhooks.streams import naming_errors

from .cache import Cache

log = get_logger(__name__)

T = TypeVar("T")

TABLE_BYTES = 4 << 20  # readers cut their tables to about this size
EDGE_BYTES = 64 << 10
LFS_POINTER = b"version https://git-lfs"

_STAMPS = ("ETag", "etag", "mtime", "created")
_ARROW_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}


class File(ABC):
    name: str  # safe to show
    remote = True
    cache: Cache | None = None  # for all that is read
    notes: Cache | None = None  # for what is read again and again, such as a footer

    def __init__(self, name: str, size: int | None = None) -> None:
        self.name, self._size = name, size
        self._stamp: object = None  # changes when the file is written
        self._edges: dict[tuple[int, int], int] = {}

    def __repr__(self) -> str:
        return f"<{self.name}>"

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = self._measure()
        return self._size

    @abstractmethod
    def _measure(self) -> int: ...

    @abstractmethod
    def _read(self, start: int, stop: int) -> tuple[bytes, object]:
        """These bytes, and the file's stamp when they were read."""

    def fetch(self, start: int, stop: int) -> bytes:
        """Exactly these bytes, which must lie within the file."""
        if self.cache is None:
            return self._fetch(start, stop)
        return self.cache.read(self.key, start, stop, self.size, self._fetch)

    def _fetch(self, start: int, stop: int) -> bytes:
        content, stamp = self._read(start, stop)
        self._check_stamp(stamp)
        return content

    @cached_property
    def key(self) -> str:
        """Stands for this version of the file in a cache."""
        return digest(self.name, self.size, self.tail(), self._stamp)

    def head(self) -> bytes:
        return self._edge(0, min(self.size, EDGE_BYTES))

    def tail(self) -> bytes:
        return self._edge(max(self.size - EDGE_BYTES, 0), self.size)

    def _edge(self, start: int, stop: int) -> bytes:
        content = self._fetch(start, stop) if stop else b""
        self._edges = {(start, stop): zlib.crc32(content), **self._edges}
        return content

    def fingerprint(self, edge: bytes) -> str:
        return digest(self.size, edge)

    def scanned(self) -> File:
        """The file to read in `read_dataset`."""
        return self

    def open(self) -> Any:
        """A seekable binary file without a buffer."""
        return _Ranges(self)

    @contextmanager
    def decompressed(self) -> Iterator[io.BufferedReader]:
        """The content as a buffered stream. Compression is told from the first bytes, not the name."""
        with ExitStack() as stack:
            raw = stack.enter_context(
                io.BufferedReader(_Ranges(self), TABLE_BYTES if self.remote else 1 << 16)
            )
            start = raw.peek(len(LFS_POINTER))[: len(LFS_POINTER)]
            self.refuse_pointer(start)
            codec = next((name for magic, name in _ARROW_CODECS.items() if start.startswith(magic)), None)
            if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
                codec = "bz2"
            try:
                inner: Any = raw
                if codec:
                    inner = stack.enter_context(pa.CompressedInputStream(raw, codec))
                elif start.startswith(b"\xfd7zXZ"):
                    inner = stack.enter_context(lzma.open(raw))
                elif start.startswith(b"PK\x03\x04"):
                    archive = stack.enter_context(zipfile.ZipFile(raw))
                    inner = stack.enter_context(archive.open(self._only_member(archive)))
                yield raw if inner is raw else io.BufferedReader(inner, EDGE_BYTES)
            except (lzma.LZMAError, zipfile.BadZipFile) as error:
                raise ValueError(f"Cannot decompress {self.name}: {error}") from error

    def _only_member(self, archive: zipfile.ZipFile) -> str:
        members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(members) != 1:
            raise ValueError(
                f"{self.name} is a zip archive of {len(members)} files, or a spreadsheet. Unpack it, or save "
                "it as CSV."
            )
        return members[0]

    def refuse_pointer(self, start: bytes) -> None:
        if start.startswith(LFS_POINTER):
            raise ValueError(f"{self.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")

    def check_size(self, size: int) -> None:
        if size != self.size:
            raise OSError(f"{self.name} changed after read_dataset: {self.size} bytes then, {size} now.")

    def _check_stamp(self, stamp: object) -> None:
        """A touch, a copy on another machine or a mirror has another stamp too, so the content decides."""
        if self._stamp not in (None, stamp):
            edges = self._edges.items()
            if not edges or any(zlib.crc32(self._read(*span)[0]) != known for span, known in edges):
                raise OSError(f"{self.name} changed after read_dataset, though not in size.")
            log.warning("the file was written again; its size and its end are the same", file=self.name)
        self._stamp = stamp


class LocalFile(File):
    remote = False

    def __init__(self, path: str) -> None:
        super().__init__(os.path.abspath(path))  # a worker has another working directory

    def _measure(self) -> int:
        return os.path.getsize(self.name)

    def _read(self, start: int, stop: int) -> tuple[bytes, object]:
        file, stamp = self._opened()
        with file:
            return bytes(file.read_at(stop - start, start)), stamp

    def fetch(self, start: int, stop: int) -> bytes:
        if not self._edges:
            self.tail()  # to know the file by, should it be touched
        return self._fetch(start, stop)

    def open(self) -> Any:
        file, stamp = self._opened()
        self._check_stamp(stamp)
        return file

    def _opened(self) -> tuple[Any, object]:
        try:
            file = pa.OSFile(self.name)
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{self.name} does not exist. On a cluster, a local path must lead to the same file on "
                "every machine."
            ) from None
        found = os.stat(self.name)  # after opening, so that it cannot vouch for a newer file
        self.check_size(found.st_size)
        return file, (found.st_ino, found.st_mtime_ns)


class StoredFile(File):
    """A file in a store that fsspec reaches, such as S3. The store's own client does the retrying.

    With a `path`, the URL only leads to the store.
    """

    def __init__(
        self, url: str, storage_options: Mapping[str, Any], path: str | None = None, size: int | None = None
    ) -> None:
        self._url, self._storage_options, self._path = url, storage_options, path
        super().__init__(safe_name(url if path is None else self._located()[0].unstrip_protocol(path)), size)

    def _located(self) -> tuple[Any, str]:
        import fsspec

        filesystem, path = fsspec.core.url_to_fs(self._url, **self._storage_options)
        return filesystem, self._path or path

    def _measure(self) -> int:
        filesystem, path = self._located()
        return int(filesystem.size(path))

    def _read(self, start: int, stop: int) -> tuple[bytes, object]:
        filesystem, path = self._located()
        content = bytes(filesystem.cat_file(path, start=start, end=stop))
        filesystem.invalidate_cache(path)
        found = filesystem.info(path)
        self.check_size(found["size"])
        return content, next((str(found[name]) for name in _STAMPS if name in found), None)


class _Ranges(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._at + size, self._file.size)
        content = self._file.fetch(self._at, stop) if self._at < stop else b""
        self._at += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def look_at(files: Sequence[File], look: Callable[[File], T], threads: int) -> list[T]:
    """`map` on threads. It raises the first file's error, without waiting for work not yet begun."""

    def named(file: File) -> T:
        with naming_errors(file.name):
            return look(file)

    with ThreadPoolExecutor(threads) as pool:
        return list((pool.map if threads > 1 else map)(named, files))


def reader_threads(remote: bool) -> int:
    # Remote reads mostly wait, so their number does not follow the cores.
    return 8 if remote else min(os.cpu_count() or 1, 8)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def safe_name(location: str) -> str:
    """A location without the password or the signature that a URL may hold."""
    if "://" not in location or "::" in location:
        return redact(location)
    parts = urlsplit(location)
    return redact(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
