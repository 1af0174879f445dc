"""CSV and TSV files as people save them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainhooks import ConfigError, get_logger

from .._io import decoding
from .._io.files import File
from .._options import CSV, Options
from . import csv_cells
from .csv_layout import Layout, detect_layout, lines_of, whole_records
from .schemas import check_columns, widest, with_declared
from .sequential import SAMPLE_BYTES, Scan, check_no_new_column

log = get_logger(__name__)


class Csv:
    option_names: Sequence[str] = CSV

    def __init__(self, options: Options) -> None:
        self._options = options

    def scan(self, file: File, limit: int) -> Scan:
        options, layout = self._options, self._layout(file, limit)
        columns: dict[str, csv_cells.Spellings] = {name: {} for name in layout.names if name}
        rows, nbytes, complete = 0, 0, True
        strays: dict[str, str] = {}
        for table in _cells(file, layout):
            undecided = {
                name: cells
                for name, cells in zip(table.schema.names, table.columns, strict=True)
                if "text" not in columns.setdefault(name, {})
                and name in (options.columns or [name])
                and name not in (options.types or ())
            }
            for name, found in zip(undecided, csv_cells.spellings([*undecided.values()]), strict=True):
                columns[name].update(found)
                if cell := csv_cells.stray_cell(undecided[name], columns[name]):
                    strays[name] = cell
            rows, nbytes = rows + table.num_rows, nbytes + table.nbytes
            if nbytes > limit:
                complete = False
                break
        decimal = options.decimal or csv_cells.decimal_mark(columns, layout.delimiter, file.name)
        if decimal == "," and options.decimal is None and layout.delimiter != ";":
            log.warning(
                "commas in numbers are read as decimal marks; decimal='.' keeps them text", file=file.name
            )
        if strays:
            _report(strays, file, layout)
        kinds = {name: csv_cells.kinds(found, decimal) for name, found in columns.items()}
        return Scan(kinds, (layout, decimal, complete), *((rows, nbytes) if complete else ()))

    def schema(self, scans: Sequence[tuple[str, Scan]], complete: bool) -> pa.Schema:
        kinds: dict[str, set[str]] = {}
        for file, scan in scans:
            if kinds and scan.found and not kinds.keys() & scan.found.keys():
                raise ConfigError(
                    f"{file} shares no column with {scans[0][0]}. If it has no header, pass column_names=."
                )
            for name, found in scan.found.items():
                kinds.setdefault(name, set()).update(found)
        if complete:
            check_columns(self._options.types, list(kinds))
        schema = pa.schema([(name, csv_cells.column_type(found)) for name, found in kinds.items()])
        return widest([("the files", with_declared(schema, self._options))], self._options.columns)

    def tables(
        self, file: File, layout: tuple[Layout, str, bool] | None, schema: pa.Schema
    ) -> Iterator[pa.Table]:
        written, decimal, _ = layout or self.scan(file, SAMPLE_BYTES).layout
        scanned = layout is not None and layout[2]  # the schema then allows for every cell
        for cells in _cells(file, written):
            present = dict(zip(cells.schema.names, cells.columns, strict=True))
            check_no_new_column(list(present), schema, self._options, file.name)
            arrays = [
                self._convert(present[field.name], field, decimal, file.name, scanned)
                if field.name in present
                else pa.nulls(cells.num_rows, field.type)
                for field in schema
            ]
            yield pa.Table.from_arrays(arrays, schema=schema)

    def _convert(
        self, cells: pa.ChunkedArray, field: pa.Field, decimal: str, name: str, scanned: bool
    ) -> pa.ChunkedArray:
        trusted = scanned or field.name in (self._options.types or ())
        try:
            return csv_cells.convert(cells, field.type, decimal, trusted=trusted)
        except (ValueError, pa.ArrowException) as error:
            raise ValueError(
                f"Column {field.name!r} of {name} is read as {field.type}, but {error}. Set its type with "
                f"types={{{field.name!r}: ...}}, or the decimal mark with decimal=."
            ) from error

    def _layout(self, file: File, limit: int) -> Layout:
        encoding = self._options.encoding or decoding.detect_encoding(file, limit)
        with decoding.opened(file, encoding) as text:
            sample = text.read(decoding.BLOCK_CHARS) + text.readline(decoding.MAX_RECORD_CHARS)
        if sample.count("\0", 0, 1024) > 8:
            raise ValueError(f"{file.name} is not text. If it is, name its encoding with encoding=.")
        return detect_layout(sample.rstrip("\x1a"), file.name, encoding, self._options)


def _report(strays: Mapping[str, str], file: File, layout: Layout) -> None:
    with decoding.opened(file, layout.encoding) as text:
        lines = lines_of(strays, islice(text, layout.skipped_lines, None), layout)
    for name, cell in strays.items():
        log.warning(
            "a column with numbers is read as text",
            file=file.name,
            column=name,
            because=cell[:32],
            line=lines.get(name),
        )


def _cells(file: File, layout: Layout) -> Iterator[pa.Table]:
    """The file's rows as text, without blank ones. An empty cell is null."""
    if not layout.names:
        return
    scale = min(len(layout.names) // 32 + 1, 16)  # work is by column, so a wide file needs longer blocks
    with decoding.opened(file, layout.encoding) as text:
        for _ in range(layout.skipped_lines):
            text.readline()
        for block in decoding.blocks(
            text, file.name, partial(whole_records, layout.delimiter, layout.quotes), scale
        ):
            if block.strip():
                yield _parse(block.encode(), layout, file.name)


def _parse(block: bytes, layout: Layout, name: str) -> pa.Table:
    names = [one or f"column_{at}" for at, one in enumerate(layout.names, 1)]
    misfits = []

    def judge(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f'{layout.delimiter} \t"'):
            misfits.append(row)
            return "error"
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=layout.quotes and '"',
                newlines_in_values=True,
                invalid_row_handler=judge,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        if not misfits:
            raise
        raise ValueError(
            f"A row of {name} has {misfits[0].actual_columns} cells, and the header has {len(names)}: "
            f"{misfits[0].text[:80]!r}. Mend the row, or pass delimiter= if it is not {layout.delimiter!r}."
        ) from None
    if layout.spaced:
        trimmed = [
            pc.replace_substring_regex(column, "^ ", "", max_replacements=1) for column in table.columns[1:]
        ]
        table = pa.table(
            [table[0], *(pc.if_else(pc.equal(one, ""), None, one) for one in trimmed)], names=names
        )
    if all(column.null_count for column in table.columns):
        table = table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
    # Spreadsheets pad rows with columns that have neither a heading nor a value.
    padding = [
        at for at, one in enumerate(layout.names) if not one and table[at].null_count == table.num_rows
    ]
    return table.select([at for at in range(len(names)) if at not in padding]) if padding else table
