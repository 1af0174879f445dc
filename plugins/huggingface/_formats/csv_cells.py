"""The type of a CSV column, from how its cells are written. It is text unless all say otherwise."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainhooks import ConfigError

# In a column of numbers or booleans these stand for no value. In any other they are text.
_MISSING = r"(?i)(|na|n/a|#n/a|<na>|null|none|nan)"
_WHOLE = r"(0|[1-9]\d*)"
_EXPONENT = r"([eE][-+]?\d+)?"

# Each cell gets the first of these that it matches, or "text".
_SPELLINGS = {
    "whole": r"-?(0|[1-9]\d{0,14})",
    "missing": _MISSING,
    "point or group": r"-?[1-9]\d{0,2}\.\d{3}",
    "point": rf"-?({_WHOLE}?\.\d+|{_WHOLE}\.){_EXPONENT}|-?{_WHOLE}[eE][-+]\d+",
    "comma or group": r"-?[1-9]\d{0,2},\d{3}",
    "comma": rf"-?{_WHOLE},\d+{_EXPONENT}",
    "long whole": r"-?([1-9]\d{15,17}|[1-8]\d{18})",
    "exponent": r"-?[1-9]\d*[eE]\d+",  # 1e3 among fractions, but 12E3 may be a part number
    "infinite": r"(?i)-?inf(inity)?",
    "grouped whole, point": r"-?[1-9]\d{0,2}(,\d{3}){1,4}",
    "grouped whole, comma": r"-?[1-9]\d{0,2}(\.\d{3}){1,4}",
    "grouped, point": r"-?[1-9]\d{0,2}(,\d{3}){1,4}(\.\d+)?",
    "grouped, comma": r"-?[1-9]\d{0,2}(\.\d{3}){1,4}(,\d+)?",
    "boolean": r"(?i)(true|false)",
}
_EITHER_MARK = {"whole": "whole", "missing": "missing", "exponent": "exponent", "infinite": "fraction"}
_ONLY_WITH = {
    ".": {"point": "fraction", "grouped, point": "fraction", "grouped whole, point": "whole"},
    ",": {"comma": "fraction", "grouped, comma": "fraction", "grouped whole, comma": "whole"},
}
# What each spelling of a number means under each decimal mark.
_WITH_DECIMAL = {
    ".": {**_EITHER_MARK, **_ONLY_WITH["."], "point or group": "fraction", "comma or group": "whole"},
    ",": {**_EITHER_MARK, **_ONLY_WITH[","], "point or group": "whole", "comma or group": "fraction"},
}
_TYPICAL = {pa.int64(): "whole", pa.float64(): "fraction", pa.bool_(): "boolean"}

Spellings = dict[str, str]  # each way in which cells are written, with an example


def spellings(columns: Sequence[pa.ChunkedArray]) -> list[Spellings]:
    """For each column of a table. All are matched at once, since Arrow compiles a pattern at every call."""
    found: list[Spellings] = [{} for _ in columns]
    chunks = [chunk for column in columns for chunk in column.chunks]
    cells = pa.chunked_array(chunks, pa.string()).combine_chunks().dictionary_encode()
    words = pc.utf8_trim_whitespace(cells.dictionary)
    if not len(words):
        return found
    numbers = cells.indices.fill_null(len(words)).to_numpy().reshape(len(columns), -1)
    left = np.arange(len(words))
    for spelling, pattern in {**_SPELLINGS, "text": "(?s).*"}.items():
        matches = _match(words.take(left), pattern).to_numpy(zero_copy_only=False)
        if matches.any():
            is_spelled_so = np.zeros(len(words) + 1, bool)  # the last stands for null
            is_spelled_so[left[matches]] = True
            left = left[~matches]
            hits = is_spelled_so[numbers]
            holders = np.flatnonzero(hits.any(axis=1))
            examples = words.take(numbers[holders, hits.argmax(axis=1)[holders]])
            for at, example in zip(holders.tolist(), examples.to_pylist(), strict=True):
                found[at][spelling] = example
    return found


def _match(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def decimal_mark(columns: Mapping[str, Spellings], delimiter: str, name: str) -> str:
    """The decimal mark of a file, from the columns that hold nothing but numbers."""
    numeric = {
        mark: {
            one: column
            for column, found in columns.items()
            if found.keys() <= allowed.keys()
            for one in found
        }
        for mark, allowed in _WITH_DECIMAL.items()
    }
    point = numeric["."].keys() & _ONLY_WITH["."].keys()
    comma = numeric[","].keys() & _ONLY_WITH[","].keys()
    # In a file split at commas, a quoted 1,5 is as likely a list of labels as a number.
    if comma and not point and delimiter != ",":
        return ","
    unsure = ["comma or group", *(["point or group"] if delimiter == ";" else [])]
    for spelling in unsure:
        column = numeric["."].get(spelling)
        if column and not point:
            raise ConfigError(
                f"{columns[column][spelling]} in column {column!r} of {name} may have a decimal mark or a "
                f"thousands separator. Pass decimal='.' or decimal=',', or types={{{column!r}: 'string'}}."
            )
    return "."


def kinds(found: Spellings, decimal: str) -> set[str]:
    """What the cells are, given the decimal mark."""
    meanings = {**_WITH_DECIMAL[decimal], "long whole": "long whole", "boolean": "boolean"}
    return {meanings.get(spelling, "text") for spelling in found}


def stray_cell(cells: pa.ChunkedArray, found: Spellings) -> str | None:
    """A cell such as Total, kg or $5 that makes text of a column in which the other cells are numbers."""
    cell = found.get("text", "")
    if not cell or cell.isdigit() or not found.keys() - {"text", "missing", "boolean", "infinite"}:
        return None
    others = pc.sum(pc.invert(_match(pc.utf8_trim_whitespace(cells), "|".join(_SPELLINGS.values())))).as_py()
    return cell if others <= max(len(cells) // 20, 2) or re.search(r"^#|\d", cell[:32]) else None


def column_type(found: set[str]) -> pa.DataType:
    found = found - {"missing"}
    if found == {"boolean"}:
        return pa.bool_()
    if found and found <= {"whole", "long whole"}:
        return pa.int64()
    # A long whole number would be rounded as a float.
    return pa.float64() if found - {"whole", "exponent"} == {"fraction"} else pa.string()


def convert(cells: pa.ChunkedArray, kind: pa.DataType, decimal: str, *, trusted: bool) -> pa.ChunkedArray:
    """Raises ValueError, or Arrow's subclass of it, for a cell that the type would change.

    The type is `trusted` if the user gave it, or if a scan has seen every cell.
    """
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return cells.cast(kind)
    # A scan that saw only part of the data may have been wrong: 007 must not become 7.
    for spelling, example in {} if trusted else spellings([cells])[0].items():
        if column_type({_TYPICAL[kind], *kinds({spelling: example}, decimal)}) != kind:
            raise ValueError(f"{example!r} is not of that type")
    if decimal == "." and kind in _TYPICAL:
        with suppress(pa.ArrowInvalid):  # most columns need none of the tidying below
            plain = cells.cast(kind)
            if kind != pa.float64() or not pc.any(pc.is_nan(plain)).as_py():
                return plain
    cells = pc.utf8_trim_whitespace(cells)
    cells = pc.if_else(_match(cells, _MISSING), None, cells)
    if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind):
        group = "," if decimal == "." else "."
        if pc.any(pc.match_substring(cells, group)).as_py():
            grouped = _match(cells, _SPELLINGS["grouped, point" if decimal == "." else "grouped, comma"])
            stray = pc.and_not(pc.match_substring(cells, group), grouped)
            if pc.any(stray).as_py():
                raise ValueError(
                    f"{cells.filter(stray)[0].as_py()!r} does not use the decimal mark {decimal!r}"
                )
            cells = pc.replace_substring(cells, group, "")
        if decimal == ",":
            cells = pc.replace_substring(cells, ",", ".")
    return cells.cast(kind)
