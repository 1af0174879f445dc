"""Finds a CSV file's delimiter and header, or says which option would settle them."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from trainhooks import ConfigError, get_logger

from .._io.decoding import BLOCK_CHARS
from .._options import Options
from .schemas import check_distinct

log = get_logger(__name__)

DELIMITERS = ",;\t|"
SAMPLED_ROWS = 200

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)*([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Layout:
    encoding: str
    delimiter: str
    names: tuple[str, ...]  # empty for a column without a heading
    skipped_lines: int  # up to the first row of data
    quotes: bool = True  # whether a quote at the start of a cell encloses it
    spaced: bool = False  # whether a space follows each delimiter


class _Row(NamedTuple):
    cells: list[str]
    end_line: int

    @property
    def filled(self) -> int:
        return sum(map(bool, map(str.strip, self.cells)))


class _Reading(NamedTuple):
    delimiter: str
    above: list[_Row]  # what is taken for a title
    table: list[_Row]
    misfit: _Row | None

    @property
    def width(self) -> int:
        return len(self.table[0].cells)


def detect_layout(sample: str, name: str, encoding: str, options: Options) -> Layout:
    lines = list(islice(io.StringIO(sample, newline=""), (options.skip_rows or 0) + 20 * SAMPLED_ROWS))
    first, delimiter = options.skip_rows or 0, options.delimiter
    if not first and lines and (told := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's own hint
        first, delimiter = 1, delimiter or told[1]
    quotes = {
        one: _has_quoting(sample, one) if options.quotes is None else options.quotes
        for one in delimiter or DELIMITERS
    }
    readings = [_read(lines, first, one, quoted, options) for one, quoted in quotes.items()]
    found = [reading for reading in readings if reading is not None]
    if not found:
        return Layout(encoding, delimiter or ",", tuple(options.column_names or ()), len(lines))
    reading = _choose(found, name)
    header = reading.table[0]
    if reading.misfit is not None:
        raise ConfigError(
            f"Line {reading.misfit.end_line} of {name} has {len(reading.misfit.cells)} cells, and line "
            f"{header.end_line} has {reading.width}. Mend the row; or pass skip_rows= if lines stand above "
            f"the header, or delimiter= if it is not {reading.delimiter!r}."
        )
    if options.column_names is not None:
        if len(options.column_names) != reading.width:
            raise ConfigError(
                f"{name} has {reading.width} columns; column_names= has {len(options.column_names)}."
            )
        return Layout(
            encoding, reading.delimiter, tuple(options.column_names), first, quotes[reading.delimiter]
        )
    names = tuple(cell.strip() for cell in header.cells)
    if options.skip_rows is None and _looks_like_data(names):
        raise ConfigError(
            f"Line {header.end_line} of {name} looks like data, not a header. Pass column_names=, or "
            f"skip_rows={header.end_line - 1} if it is the header."
        )
    if options.skip_rows is None and _has_second_heading(reading):
        raise ConfigError(
            f"{name} seems to have two rows of headings. Pass skip_rows={header.end_line} to use the second, "
            f"or skip_rows={header.end_line - 1} if that one is data."
        )
    check_distinct([one for one in names if one], name)
    if reading.above:
        log.warning(
            "lines above the header are skipped; skip_rows= sets how many",
            file=name,
            header_line=header.end_line,
        )
    # After a space, a quote does not enclose a cell, so such a file is left as it is.
    cells = [cell for row in reading.table for cell in row.cells[1:] if cell]
    spaced = bool(cells) and all(cell[0] == " " and cell[1:2] != '"' for cell in cells)
    return Layout(encoding, reading.delimiter, names, header.end_line, quotes[reading.delimiter], spaced)


def lines_of(cells: Mapping[str, str], text: Iterable[str], layout: Layout) -> dict[str, int]:
    """The line on which each of these columns first has this cell."""
    reader = _reader(text, layout.delimiter, layout.quotes)
    sought = {at: name for at, name in enumerate(layout.names) if name in cells}
    lines: dict[str, int] = {}
    with suppress(csv.Error):
        while sought and (row := next(reader, None)) is not None:
            for at in [at for at in sought if row[at:] and row[at].strip() == cells[sought[at]]]:
                lines[sought.pop(at)] = layout.skipped_lines + reader.line_num
    return lines


def _reader(lines: Iterable[str], delimiter: str, quotes: bool) -> Any:
    """Only the shape matters here, and the csv module refuses long cells."""
    plain = rf'[^"{re.escape(delimiter)}\r\n]'
    long = re.compile(f"(?<!{plain})({plain}{{999}}){plain}+")
    shortened = (
        long.sub(r"\1", line) if len(line) > 999 and max(map(len, line.split(delimiter))) > 999 else line
        for line in lines
    )
    return csv.reader(shortened, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE)


def whole_records(delimiter: str, quotes: bool, text: str) -> int:
    """The length of the complete records at the start of the text."""
    if not quotes or '"' not in text:
        return max(text.rfind("\n"), text.rfind("\r")) + 1
    # A quote is special only at the start of a cell, and must then close at its end. Arrow's parser
    # would drop other quotes from the text, or join rows, without a word.
    ends = re.escape(delimiter) + r"\r\n"
    plain, quoted = r'[^"\r\n]*+', rf'[^"]*+(?:""[^"]*+)*+"(?=[{ends}])'
    record = rf'{plain}(?:"(?:(?<=[^{ends}]")|{quoted}){plain})*+[\r\n]'
    return re.match(f"(?:{record})*+", text).end()  # type: ignore[union-attr]


def _has_quoting(sample: str, delimiter: str) -> bool:
    """Many TSV files hold raw text, in which a quote is a character like any other."""
    if delimiter != "\t":
        return True
    unparsed = len(sample) + 1 - whole_records(delimiter, True, sample + "\n")
    return unparsed <= (BLOCK_CHARS // 8 if len(sample) >= BLOCK_CHARS else 0)  # a sample may end in a cell


def _read(lines: list[str], first: int, delimiter: str, quotes: bool, options: Options) -> _Reading | None:
    reader = _reader(lines[first:], delimiter, quotes)
    rows: list[_Row] = []
    with suppress(csv.Error):  # judge by the rows so far; the full read reports what is wrong
        rows.extend(_Row(cells, first + reader.line_num) for cells in islice(reader, SAMPLED_ROWS))
    if len(lines) - first == 20 * SAMPLED_ROWS and len(rows) > 1:
        rows.pop()  # the sample may end inside it
    filled = [row for row in rows if row.filled]
    if not filled:
        return None
    widths = Counter(len(row.cells) for row in filled)
    width = max(widths, key=lambda one: (widths[one], one))
    start = 0
    if options.skip_rows is None and options.column_names is None:
        start = _header_index(filled, rows, width)
    table = filled[start:]
    misfit = next((row for row in table if len(row.cells) != len(table[0].cells)), None)
    return _Reading(delimiter, filled[:start], table, misfit)


def _header_index(filled: list[_Row], rows: list[_Row], width: int) -> int:
    """A title is a row with just its first cell filled, or a short row with a gap somewhere below it."""
    width = max([width, *(len(row.cells) for row in filled[-1:])])
    full = next((at for at, row in enumerate(filled) if len(row.cells) == width and not _is_lone(row)), 0)
    gap = max(
        (row.end_line for row in rows if not row.filled and row.end_line < filled[full].end_line), default=0
    )
    if all(_is_lone(row) or row.end_line < gap or row.cells[0].startswith("#") for row in filled[:full]):
        return full
    return 0


def _is_lone(row: _Row) -> bool:
    return row.filled == 1 and bool(row.cells[0].strip())


def _choose(readings: list[_Reading], name: str) -> _Reading:
    def fault(reading: _Reading) -> tuple[bool, int]:
        return reading.misfit is not None, len(reading.above)

    # Splitting "x / 1,5 / 2,5" at commas would make a title of x and a header of 1 and 5.
    split = [
        one
        for one in readings
        if one.width > 1 and not (one.above and (_looks_like_data(one.table[0].cells) or len(one.table) == 1))
    ]
    if not split:
        single = [one._replace(above=[], table=one.above + one.table) for one in readings]
        fitting = [one for one in single if all(len(row.cells) == 1 for row in one.table)]
        for one in fitting[:1]:
            heading, *cells = (row.cells[0].strip() for row in one.table)
            if "," not in heading and all(map(_NUMBER.fullmatch, cells)):
                return one._replace(misfit=None)
        return readings[0]
    best, *others = sorted(split, key=fault)
    if others and fault(others[0]) == fault(best) and best.misfit is None:
        raise ConfigError(
            f"{name} splits evenly at both {best.delimiter!r} and {others[0].delimiter!r}. Pass delimiter=."
        )
    if best.above and any(cell[:1] == " " for cell in best.table[0].cells[1:]) and len(best.above) == 1:
        raise ConfigError(
            f"{name} is either one column of text or a table under a title. Pass skip_rows= for a title, "
            "or for one column a delimiter= that the text does not hold, such as '\\t'."
        )
    return best


def _has_second_heading(reading: _Reading) -> bool:
    """Merged cells leave gaps in the upper row of headings."""
    upper, *lower = reading.table[:2]
    return any(
        row.filled == reading.width
        and not any(_NUMBER.fullmatch(cell.strip()) for cell in row.cells)
        and not all(cell.strip() for cell in upper.cells[1:])
        for row in lower
    )


def _looks_like_data(cells: tuple[str, ...] | list[str]) -> bool:
    named = [cell.strip() for cell in cells if cell.strip()]
    numbers = [cell for cell in named if _NUMBER.fullmatch(cell)]
    if numbers == [str(at) for at in range(len(numbers))] and len(numbers) > 1:
        return False  # how pandas heads the columns of an array
    return len(numbers) == len(named) or any(not cell.isdigit() for cell in numbers)
