"""A trainhooks source plugin: `hooks.read_dataset("sqlite:shop.db/orders")` streams the table `orders`."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainhooks import hookimpl
from trainhooks.streams import Piece, Source, SourcePlugin, Stream, StreamOptions, naming_errors

PIECE_ROWS = 1000


def query(database: Path, sql: str) -> pa.Table:
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
        cursor = connection.execute(sql)
        rows = cursor.fetchall()
    return pa.table({column[0]: [row[at] for row in rows] for at, column in enumerate(cursor.description)})


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


class Rows(Piece):
    def __init__(self, database: Path, sql: str, rows: int) -> None:
        self.database, self.sql, self.rows, self.name = database, sql, rows, str(database)

    def tables(self) -> Iterator[pa.Table]:
        yield query(self.database, self.sql)


class SQLite(SourcePlugin):
    @hookimpl
    def read_dataset(self, source: object, options: Mapping[str, Any]) -> Stream | None:
        if not isinstance(source, str) or not source.startswith("sqlite:"):
            return None
        checked, path = StreamOptions.parse(options), Path(source.removeprefix("sqlite:")).absolute()
        database, table = path.parent, quoted(path.name)
        columns = ", ".join(map(quoted, checked.columns or ())) or "*"
        ranges = f"SELECT min(rowid) AS first, max(rowid) AS last, count(*) AS count FROM {table}"
        with naming_errors(source):
            spans = query(database, f"{ranges} GROUP BY rowid / {PIECE_ROWS} ORDER BY 1").to_pylist()
        select = f"SELECT {columns} FROM {table} WHERE rowid BETWEEN"
        pieces = [
            Rows(database, f"{select} {span['first']} AND {span['last']} ORDER BY rowid", span["count"])
            for span in spans
        ]
        identity = f"{table}: {sum(span['count'] for span in spans)} rows, ending {spans[-1:]}"
        return self.stream(Source(pieces, identity), checked)
