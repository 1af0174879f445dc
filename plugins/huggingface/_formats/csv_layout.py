"""Finds a CSV file's delimiter and header, or says which option would settle them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from trainhooks import ConfigError, get_logger

from .._options import Options
from .csv_dialect import Dialect
from .schemas import check_distinct

log = get_logger(__name__)

DELIMITERS = ",;\t|"
SAMPLED_ROWS = 200

_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)*([eE][-+]?\d+)?")


class Layout(NamedTuple):
    dialect: Dialect
    names: Sequence[str]  # empty for a column without a heading
    skipped_lines: int  # up to the first row of data


class _Row(NamedTuple):
    cells: list[str]
    end_line: int

    @property
    def filled(self) -> int:
        return sum(map(bool, map(str.strip, self.cells)))


class _Reading(NamedTuple):
    dialect: Dialect
    above: list[_Row]  # what is taken for a title
    table: list[_Row]
    misfit: _Row | None

    @property
    def width(self) -> int:
        return len(self.table[0].cells)


def detect_layout(sample: str, name: str, options: Options) -> Layout:
    first = options.skip_rows or 0
    lines = list(islice(io.StringIO(sample, newline=""), first + 20 * SAMPLED_ROWS))
    hint = None if first else re.match(r'"?sep=(.)"?[ \t]*(?![^\r\n])', sample)  # Excel's own
    first += bool(hint)
    delimiters = options.delimiter or (hint[1] if hint else DELIMITERS)
    dialects = [Dialect.of(sample[sum(map(len, lines[:first])) :], one, options.quotes) for one in delimiters]
    found = list(filter(None, (_read(lines, first, dialect, options) for dialect in dialects)))
    if not found:
        return Layout(dialects[0], options.column_names or (), len(lines))
    reading = _choose(found, name)
    header = reading.table[0]
    if reading.misfit is not None:
        raise ConfigError(
            f"Line {reading.misfit.end_line} of {name} has {len(reading.misfit.cells)} cells, and line "
            f"{header.end_line} has {reading.width}. Mend the row; or pass skip_rows= if lines stand above "
            f"the header, or delimiter= if it is not {reading.dialect.delimiter!r}."
        )
    if options.column_names is not None:
        if len(options.column_names) != reading.width:
            raise ConfigError(
                f"{name} has {reading.width} columns; column_names= has {len(options.column_names)}."
            )
        return Layout(reading.dialect, options.column_names, first)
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
    return Layout(reading.dialect, names, header.end_line)


def _read(lines: list[str], first: int, dialect: Dialect, options: Options) -> _Reading | None:
    reader = dialect.reader(lines[first:])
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
    start = (
        _header_index(filled, rows, width) if options.skip_rows is None and not options.column_names else 0
    )
    table = filled[start:]
    misfit = next((row for row in table if len(row.cells) != len(table[0].cells)), None)
    return _Reading(dialect, filled[:start], table, misfit)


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
            f"{name} splits evenly at both {best.dialect.delimiter!r} and "
            f"{others[0].dialect.delimiter!r}. Pass delimiter=."
        )
    is_like_prose = best.dialect.spaced or any(cell[:1] == " " for cell in best.table[0].cells[1:])
    if len(best.above) == 1 and is_like_prose:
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


def _looks_like_data(cells: Sequence[str]) -> bool:
    named = [cell.strip() for cell in cells if cell.strip()]
    numbers = [cell for cell in named if _NUMBER.fullmatch(cell)]
    if numbers == [str(at) for at in range(len(numbers))] and len(numbers) > 1:
        return False  # how pandas heads the columns of an array
    return len(numbers) == len(named) or any(not cell.isdigit() for cell in numbers)
