"""Text files in any common encoding, cut into blocks of whole records."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from charset_normalizer import from_bytes

from trainhooks import ConfigError, get_logger

from ._files import File

log = get_logger(__name__)

BLOCK_CHARS = 1 << 20
MAX_RECORD_CHARS = 64 << 20

# Symbols that no Western word holds, and that the letters of other encodings turn into.
_GARBLED = re.compile(r"[\u0192\u2021\u02c6\u2030\u02dc\xa4\xa6\xa8\xac\xaf\xb3\xb8\xb9\xbe][^\W\d]")

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def detect_encoding(file: File, limit: int) -> str:
    """The encoding of about the first `limit` bytes. Only a safe guess is made."""
    with file.decompressed() as stream:
        block = stream.read(BLOCK_CHARS)
        if marked := next((name for mark, name in _MARKS.items() if block.startswith(mark)), None):
            return marked
        if b"\0" in block[:2]:
            return "utf-16-be" if block[0] == 0 else "utf-16-le"
        utf8, seen, was_ascii = codecs.getincrementaldecoder("utf-8")(), 0, True
        while True:
            try:
                was_ascii &= utf8.decode(block, final=not block).isascii()
            except UnicodeDecodeError as error:
                return _legacy_encoding(file.name, block, was_ascii and error.object[: error.start].isascii())
            seen += len(block)
            if not block or seen > limit:
                return "utf-8"
            block = stream.read(BLOCK_CHARS)


def _legacy_encoding(name: str, block: bytes, no_utf8_seen: bool) -> str:
    sample = b"\n".join([line for line in block.splitlines() if not line.isascii()][:2000])[: 1 << 16]
    if no_utf8_seen and _is_western(sample):
        log.warning(
            "the file is not UTF-8 and is read as cp1252; pass encoding= to confirm or change", file=name
        )
        return "cp1252"
    best = from_bytes(sample).best() if no_utf8_seen else None
    guess = f" It may be {best.encoding}." if best else " It may be damaged, or not text."
    raise ConfigError(f"{name} is not UTF-8, UTF-16 or cp1252.{guess} Name its encoding with encoding=.")


def _is_western(sample: bytes) -> bool:
    try:
        text = sample.decode("cp1252")
    except UnicodeDecodeError:
        return False
    if _GARBLED.search(text):
        return False
    if from_bytes(sample, cp_isolation=["cp1252"]):
        return True
    # The detector takes a few short cells for noise. In other scripts, high bytes come in long runs.
    return "\0" not in text and "???" not in text.replace("?", " ").encode("ascii", "replace").decode()


@contextmanager
def opened(file: File, encoding: str) -> Iterator[io.TextIOWrapper]:
    with file.decompressed() as stream:
        try:
            yield io.TextIOWrapper(stream, "utf-8-sig" if _is_utf8(encoding) else encoding, newline="")
        except UnicodeError as error:
            raise ConfigError(
                f"{file.name} is not {encoding} throughout ({error}). Name its encoding with encoding=."
            ) from error


def _is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name == "utf-8"


def blocks(
    text: io.TextIOWrapper, name: str, whole_records: Callable[[str], int], scale: int = 1
) -> Iterator[str]:
    """Blocks that end with a record. `whole_records` gives the length of the complete ones in a text."""
    held = ""
    while more := text.read(max(BLOCK_CHARS * scale, len(held))):
        held += more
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
