"""CSV and TSV files as people save them."""

import csv
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import islice, takewhile

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from trainhooks import ConfigError, get_logger

from .._io import decoding
from .._io.files import File
from .._options import CSV
from . import csv_cells
from .csv_layout import Layout, detect_layout
from .schemas import check_columns, widest, with_declared
from .sequential import SAMPLE_BYTES, Format, Scan

log = get_logger(__name__)


class Csv(Format):
    option_names = CSV

    def scan(self, file: File, limit: int) -> Scan:
        options = self.options
        layout = self._layout(file)
        columns: dict[str, csv_cells.Spellings] = {name: {} for name in layout.names if name}
        strays: dict[str, str] = {}
        scan = Scan()
        for table in scan.within(limit, self._cells(file, layout)):
            undecided = {
                name: cells
                for name, cells in zip(table.schema.names, table.columns, strict=True)
                if "text" not in columns.setdefault(name, {})
                and options.wants(name)
                and name not in (options.types or ())
            }
            for name, found in zip(undecided, csv_cells.spellings([*undecided.values()]), strict=True):
                columns[name].update(found)
                cell = csv_cells.stray_cell(undecided[name], columns[name])
                if cell:
                    strays[name] = cell
        decimal = options.decimal or csv_cells.decimal_mark(columns, layout.dialect.delimiter, file.name)
        if decimal == "," and options.decimal is None and layout.dialect.delimiter != ";":
            log.warning(
                "commas in numbers are read as decimal marks; decimal='.' keeps them text", file=file.name
            )
        if strays:
            self._report(strays, file, layout)
        scan.columns = {name: csv_cells.kinds(found, decimal) for name, found in columns.items()}
        scan.layout = layout, decimal
        return scan

    def schema(self, scans: Mapping[str, Scan], complete: bool) -> pa.Schema:
        kinds: dict[str, set[str]] = {}
        for file, scan in scans.items():
            if kinds and scan.columns and not kinds.keys() & scan.columns.keys():
                raise ConfigError(
                    f"{file} shares no column with {next(iter(scans))}. If it has no header, pass "
                    "column_names=."
                )
            for name, found in scan.columns.items():
                kinds.setdefault(name, set()).update(found)
        if complete:
            check_columns(self.options.types, list(kinds))
        schema = pa.schema([(name, csv_cells.column_type(found)) for name, found in kinds.items()])
        return widest([("the files", with_declared(schema, self.options.types))], self.options.columns)

    def tables(self, file: File, scan: Scan, schema: pa.Schema) -> Iterator[pa.Table]:
        layout, decimal = scan.layout or self.scan(file, SAMPLE_BYTES).layout
        types = dict(zip(schema.names, schema.types, strict=True))
        for table in self._cells(file, layout):
            columns = dict(zip(table.schema.names, table.columns, strict=True))
            for name in filter(types.__contains__, columns):
                trusted = scan.rows is not None or name in (self.options.types or ())
                try:
                    columns[name] = csv_cells.convert(columns[name], types[name], decimal, trusted=trusted)
                except (ValueError, pa.ArrowException) as error:
                    raise ValueError(
                        f"Column {name!r} of {file.name} is read as {types[name]}, but {error}. Set its type "
                        f"with types={{{name!r}: ...}}, or the decimal mark with decimal=."
                    ) from error
            yield self.fitted(pa.table(columns), schema, file)

    def _layout(self, file: File) -> Layout:
        with decoding.as_text(file, self.options.encoding) as text:
            sample = text.read(decoding.BLOCK_CHARS) + text.readline(decoding.MAX_RECORD_CHARS)
        if sample.count("\0", 0, 1024) > 8:
            raise ValueError(f"{file.name} is not text. If it is, name its encoding with encoding=.")
        return detect_layout(sample.rstrip("\x1a"), file.name, self.options)

    def _cells(self, file: File, layout: Layout) -> Iterator[pa.Table]:
        """The file's rows as text, without blank ones. An empty cell is null."""
        scale = min(len(layout.names) // 32 + 1, 16)  # work is by column, so a wide file needs longer blocks
        with decoding.as_text(file, self.options.encoding) as text:
            for _ in range(layout.skipped_lines):
                text.readline()
            for _, block in decoding.blocks(
                text,
                file.name,
                line=layout.skipped_lines + 1,
                whole_records=layout.dialect.whole_records,
                scale=scale,
            ):
                if layout.names and block.strip():
                    yield _parse(layout.dialect.unspaced(block).encode(), layout, file.name)

    def _report(self, strays: Mapping[str, str], file: File, layout: Layout) -> None:
        """Logs each column's stray cell, with the line on which it first stands."""
        sought = {at: name for at, name in enumerate(layout.names) if name in strays}
        lines = {}
        with decoding.as_text(file, self.options.encoding) as text, suppress(csv.Error):
            reader = layout.dialect.reader(islice(text, layout.skipped_lines, None))
            for row in takewhile(lambda _: sought, reader):
                for at in [at for at in sought if row[at:] and row[at].strip() == strays[sought[at]]]:
                    lines[sought.pop(at)] = layout.skipped_lines + reader.line_num
        for name, cell in strays.items():
            log.warning(
                "a column with numbers is read as text",
                file=file.name,
                column=name,
                because=cell[:32],
                line=lines.get(name),
            )


def _parse(block: bytes, layout: Layout, name: str) -> pa.Table:
    names = [one or f"column_{at}" for at, one in enumerate(layout.names, 1)]
    misfits = []

    def judge(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f'{layout.dialect.delimiter} \t"'):
            misfits.append(row)
            return "error"
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=layout.dialect.delimiter,
                quote_char=layout.dialect.quotes and '"',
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
            f"{misfits[0].text[:80]!r}. Mend the row, or pass delimiter= if it is not "
            f"{layout.dialect.delimiter!r}."
        ) from None
    if all(column.null_count for column in table.columns):
        table = table.filter(reduce(pc.or_, map(pc.is_valid, table.columns)))
    # Spreadsheets pad rows with columns that have neither a heading nor a value.
    padding = [
        at for at, one in enumerate(layout.names) if not one and table[at].null_count == table.num_rows
    ]
    return table.select([at for at in range(len(names)) if at not in padding]) if padding else table
