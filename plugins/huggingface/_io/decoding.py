"""From a file's bytes to its content: unpacked, as text, and cut into blocks of whole records."""

import codecs
import io
import json
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from trainhooks import ConfigError

from .files import EDGE_BYTES, File

BLOCK_CHARS = 1 << 20
MAX_RECORD_CHARS = 64 << 20


def _only_member(stream: Any) -> Any:
    archive = zipfile.ZipFile(stream)
    members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if len(members) != 1:
        raise zipfile.BadZipFile(
            f"it is a zip archive of {len(members)} files, or a spreadsheet. Unpack it, or save it as CSV."
        )
    return archive.open(members[0])


# By a file's first bytes, since a download may have lost its suffix, or have been unpacked on the way.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": partial(pa.CompressedInputStream, compression="gzip"),
    rb"\x28\xb5\x2f\xfd": partial(pa.CompressedInputStream, compression="zstd"),
    rb"\x04\x22\x4d\x18": partial(pa.CompressedInputStream, compression="lz4"),
    rb"BZh.1AY&SY": partial(pa.CompressedInputStream, compression="bz2"),
    rb"\xfd7zXZ": lzma.open,
    rb"PK\x03\x04": _only_member,
}


@contextmanager
def decompressed(file: File) -> Iterator[io.BufferedReader]:
    with file.buffered() as raw:
        start = raw.peek(64)
        file.refuse_pointer(start)
        unpack = next((_UNPACKERS[magic] for magic in _UNPACKERS if re.match(magic, start)), None)
        try:
            with io.BufferedReader(unpack(raw), EDGE_BYTES) if unpack else raw as stream:
                yield stream
        except (lzma.LZMAError, zipfile.BadZipFile) as error:
            raise ValueError(f"Cannot decompress {file.name}: {error}") from error


@contextmanager
def as_text(file: File, encoding: str | None, newline: str | None = "") -> Iterator[io.TextIOWrapper]:
    """Without an `encoding` it is Unicode, of which the first four bytes tell the kind."""
    with decompressed(file) as stream:
        encoding = codecs.lookup(encoding or json.detect_encoding(stream.peek(4))).name
        try:
            yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, newline=newline)
        except UnicodeError as error:
            raise ConfigError(
                f"{file.name} is not {encoding} text ({error}). Name its encoding, such as "
                "encoding='cp1252' for Western European text from Windows."
            ) from error


def whole_lines(text: str) -> int:
    """The length of the complete lines at the start of the text."""
    return max(text.rfind("\n"), text.rfind("\r")) + 1


def blocks(
    text: io.TextIOWrapper,
    name: str,
    *,
    line: int = 1,
    held: str = "",
    whole_records: Callable[[str], int] = whole_lines,
    scale: int = 1,
) -> Iterator[tuple[int, str]]:
    """Blocks that end with a record, each with the number of its first line.

    Args:
        line: The number of the first line.
        held: What has been read of the text already.
        whole_records: Gives the length of the complete records at the start of a text.
        scale: How many times longer than usual the blocks are, but for the one that a first batch waits for.
    """
    size = BLOCK_CHARS
    while more := text.read(max(size, len(held))):
        held += more
        del more  # a large mix has hundreds of these generators waiting
        size = BLOCK_CHARS * scale
        end = whole_records(held)
        if end:
            block = held[:end]
            held = held[end:]
            yield line, block
            line += block.count("\n")
        elif len(held) > MAX_RECORD_CHARS:
            raise ValueError(
                f"Line {line} of {name} is longer than allowed: a record of over {MAX_RECORD_CHARS >> 20} "
                "million characters. In a CSV file, look for a quote that is never closed."
            )
    held = held.rstrip("\x1a")  # old Windows programs end a file with it
    if whole_records(held + "\n") <= len(held):
        raise ValueError(
            f"{name} is cut short or has a quote that is never closed at the end of its cell, from line "
            f"{line} on: {held[:60]!r}. If quotes are plain text in this file, pass quotes=False."
        )
    if held:
        yield line, held + "\n"
