"""Text files in any common encoding, cut into blocks of whole records."""

from __future__ import annotations

import codecs
import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from charset_normalizer import from_bytes

from trainhooks import ConfigError, get_logger

from .files import File

log = get_logger(__name__)

BLOCK_CHARS = 1 << 20
MAX_RECORD_CHARS = 64 << 20

SAMPLE_BYTES = 1 << 16

_INSIDE_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)  # of UTF-8, or a UTF-16 pair
# Nearly any bytes decode as cp1252, and the library finds more noise in French than in misread Polish.
# No Western text has a symbol before a letter, four odd characters in a row, or the start of a UTF-8 one.
_NOT_WESTERN = re.compile(
    rb"[\x83\x87-\x89\x98\xa4\xa6\xa8\xac\xaf\xb3\xb8\xb9\xbe][A-Za-z\xc0-\xff]"
    rb"|[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]"
)


def detect_encoding(file: File, limit: int) -> str:
    """The encoding of about the first `limit` bytes, if it is one of those that need no option."""
    sample = _sample(file, limit)
    # Free to choose UTF-16 without a mark, the library takes much Western text for Chinese.
    unmarked = ["utf_16_le", "utf_16_be"] if b"\0" in sample[:2] else ["utf_8", "cp1252"]
    matches = from_bytes(
        sample, cp_isolation=["utf_16", "utf_32", *unmarked], threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda one: one.encoding == "cp1252", default=None)
    if match is None or (match.encoding == "cp1252" and _NOT_WESTERN.search(sample)):
        raise ConfigError(f"{file.name} is not UTF-8, UTF-16 or cp1252. Name its encoding with encoding=.")
    if match.encoding == "cp1252":
        log.warning(
            "the file is not UTF-8 and is read as cp1252; pass encoding= to confirm or change", file=file.name
        )
    return codecs.lookup(match.encoding).name


def _sample(file: File, limit: int) -> bytes:
    """The first block that is more than plain ASCII, ending with a whole character."""
    with file.decompressed() as stream:
        for _ in range(limit // SAMPLE_BYTES + 1):
            block = stream.read(SAMPLE_BYTES)
            if not block:
                break
            if not block.isascii() or b"\0" in block[:2]:
                while _INSIDE_CHARACTER.match(stream.peek(2)[:2]) and len(block) < 2 * SAMPLE_BYTES:
                    block += stream.read(4)
                return block
    return b"\n"


@contextmanager
def opened(file: File, encoding: str, newline: str | None = "") -> Iterator[io.TextIOWrapper]:
    with file.decompressed() as stream:
        try:
            yield io.TextIOWrapper(stream, "utf-8-sig" if _is_utf8(encoding) else encoding, newline=newline)
        except UnicodeError as error:
            raise ConfigError(
                f"{file.name} is not {encoding} throughout ({error}). Name its encoding with encoding=."
            ) from error


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name == "utf-8"


def blocks(
    text: io.TextIOWrapper, name: str, whole_records: Callable[[str], int], scale: int = 1
) -> Iterator[str]:
    """Blocks that end with a record. `whole_records` gives the length of the complete ones in a text.

    Blocks are `scale` times as long as usual, but for the first, which a first batch waits for.
    """
    held, size = "", BLOCK_CHARS
    while more := text.read(max(size, len(held))):
        held, size = held + more, BLOCK_CHARS * scale
        if end := whole_records(held):
            yield held[:end]
            held = held[end:]
        elif len(held) > MAX_RECORD_CHARS:
            limit = f"{MAX_RECORD_CHARS >> 20} million characters"
            raise ValueError(f"{name} has a record of over {limit}, or {_unclosed(held)}")
    if held.strip("\x1a \t\r\n"):  # old Windows programs end a file with 0x1a
        held += "\n"
        if whole_records(held) != len(held):
            raise ValueError(f"{name} is cut short or has {_unclosed(held)}")
        yield held


def _unclosed(record: str) -> str:
    return (
        f"a quote that is never closed at the end of its cell, in {record[:60]!r}. If quotes are plain "
        "text in a CSV file, pass quotes=False."
    )


def line_blocks(
    text: io.TextIOWrapper, name: str, line: int = 1, held: str = ""
) -> Iterator[tuple[int, str]]:
    """Blocks of whole lines, each with the number of its first. `held` has been read already."""
    while block := held + text.read(BLOCK_CHARS):
        begun = len(block) - block.rfind("\n") - 1
        rest = text.readline(max(MAX_RECORD_CHARS - begun, 0) + 1) if begun else ""
        if begun + len(rest.rstrip("\n")) > MAX_RECORD_CHARS:
            line += block.count("\n")
            raise ValueError(
                f"Line {line} of {name} is longer than {MAX_RECORD_CHARS >> 20} million characters."
            )
        block = (block + rest).rstrip("\x1a")
        yield line, block
        line, held = line + block.count("\n"), ""
