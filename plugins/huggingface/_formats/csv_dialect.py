"""How a CSV file sets its cells apart."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._io.decoding import BLOCK_CHARS, whole_lines

SPACING_CHARS = 1 << 16  # that tell whether a space follows each delimiter

_QUOTED = r'"[^"]*+(?:""[^"]*+)*+"'


class Dialect(NamedTuple):
    delimiter: str
    quotes: bool = True  # whether a quote at the start of a cell encloses it
    spaced: bool = False  # whether a space follows each delimiter

    @classmethod
    def of(cls, sample: str, delimiter: str, quotes: bool | None) -> Dialect:
        if quotes is None and delimiter == "\t":
            # Many TSV files hold raw text, in which a quote is a character like any other.
            unparsed = len(sample) + 1 - cls(delimiter).whole_records(sample + "\n")
            quotes = unparsed <= (
                BLOCK_CHARS // 8 if len(sample) >= BLOCK_CHARS else 0
            )  # it may end in a cell
        quotes = quotes is not False
        # A quote that the sample leaves open ends it.
        bare = re.sub(f'{_QUOTED}|"(?s:.*)', '"', sample[:SPACING_CHARS]) if quotes else sample
        unspaced = re.search(rf'{re.escape(delimiter)}[^ "\r\n{re.escape(delimiter)}]', bare)
        return cls(delimiter, quotes, spaced=f"{delimiter} " in bare and not unspaced)

    def whole_records(self, text: str) -> int:
        """The length of the complete records at the start of the text."""
        if not self.quotes or '"' not in text:
            return whole_lines(text)
        # A quote is special only at the start of a cell, and must then close at its end. Arrow's parser
        # would drop other quotes from the text, or join rows, without a word.
        ends = re.escape(self.delimiter) + r"\r\n"
        after_space = f'(?<!{re.escape(self.delimiter)} ")' if self.spaced else ""
        plain = r'[^"\r\n]*+'
        record = rf'{plain}(?:(?:"(?<=[^{ends}]"){after_space}|{_QUOTED}(?=[{ends}])){plain})*+[\r\n]'
        return re.match(f"(?:{record})*+", text).end()  # type: ignore[union-attr]

    def unspaced(self, records: str) -> str:
        """Without the space after each delimiter, which would also keep a quote from enclosing its cell."""
        if not self.spaced:
            return records
        if not self.quotes or '"' not in records:
            return records.replace(f"{self.delimiter} ", self.delimiter)
        pattern = rf"((?<![^\r\n]){_QUOTED})|({re.escape(self.delimiter)}) ?({_QUOTED})?"
        return re.sub(pattern, r"\1\2\3", records)

    def reader(self, lines: Iterable[str]) -> Any:
        """Only the shape matters here, and the csv module refuses long cells."""
        plain = rf'[^"{re.escape(self.delimiter)}\r\n]'
        long = re.compile(f"(?<!{plain})({plain}{{999}}){plain}+")
        shortened = (
            long.sub(r"\1", line)
            if len(line) > 999 and max(map(len, line.split(self.delimiter))) > 999
            else line
            for line in lines
        )
        return csv.reader(
            shortened,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
        )
