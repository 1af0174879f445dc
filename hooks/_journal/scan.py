"""Reads a journal's metrics in bulk, as columns, for those who want its numbers and not its events."""

from __future__ import annotations

import collections
import struct
import time
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from .file import lost_at_the_end
from .format import Record, SeriesKey, fastest_loads
from .liveness import FRESH_SECONDS, is_alive
from .reader import JournalReader

# Columns are handed over after this many bytes of the file, which bounds the memory.
_CHUNK_BYTES = 16 << 20
_WHOLE_FIELDS = 4  # of a row: the line's number, iteration, step and epoch


class Rows(NamedTuple):
    """Where and when each value of a column was logged. Metrics that come together share this."""

    line: array[int]
    iteration: array[int]
    step: array[int]
    epoch: array[int]
    time: array[float]


class Column(NamedTuple):
    key: SeriesKey
    rows: Rows
    values: array[float]


class Scan:
    """Iterate it for the columns of what a reader reads. Its attributes are whole afterwards."""

    start: Record
    latest: Record

    def __init__(self, reader: JournalReader) -> None:
        self.path = reader.path
        self._reader = reader
        self.params: dict[str, Any] = {}
        self.checkpoint: str | None = None
        self.total_iterations: int | None = None
        self.artifacts = 0
        self.alive: bool | None = None
        # For each stage, scope and set of names: how a row is packed, and the rows.
        self._tables: dict[tuple[str, ...], tuple[Callable[..., bytes], bytearray]] = {}

    @property
    def end(self) -> Record | None:
        return self.latest if self.latest["event"] == "run_end" else None

    @property
    def status(self) -> str:
        if self.end:
            return str(self.end["status"])
        is_fresh = self.start["process"] and time.time() - self.latest["time"] < FRESH_SECONDS
        is_going = is_fresh if self.alive is None else self.alive
        return "running" if is_going and not self.lost else "interrupted"

    @property
    def lost(self) -> int:
        return int(self.end["lost"]) if self.end else lost_at_the_end(self.path)

    def __iter__(self) -> Iterator[Column]:
        with self._reader as reader:
            self.start = reader.read_start()
            # Asked first: a run that ends while this reads was not killed.
            self.alive = is_alive(self.start["process"])
            self._take(self.start, 1)
            while self._read_chunk(reader):
                yield from self._columns()
            yield from self._columns()

    def finish(self) -> Self:
        """Read it for its attributes alone."""
        collections.deque(self, maxlen=0)
        return self

    def _read_chunk(self, reader: JournalReader) -> bool:
        """Whether more follows. The two common lines are taken at a glance, and all others by the reader."""
        loads, tables, until = fastest_loads(), self._tables, reader.until  # locals are quicker
        room = _CHUNK_BYTES
        glanced = None
        for number, raw in enumerate(reader.raw_lines(), reader.line + 1):
            try:
                record = loads(raw)
                event = record["event"]
                iteration = record["iteration"]
                is_taken = iteration < until and "total_iterations" not in record and "for" not in record
                if is_taken and event == "metrics":
                    metrics = record["metrics"]
                    pack, table = tables[record["stage"], record["scope"], *metrics]
                    step = record.get("step", iteration)
                    table += pack(number, iteration, step, record["epoch"], record["time"], *metrics.values())
                elif event != "iteration_end":
                    is_taken = False
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError, struct.error):
                is_taken = False
            if is_taken:
                glanced = raw, number
            else:
                if glanced:  # it may be the latest
                    self.latest = reader.check(*glanced) or self.latest
                    glanced = None
                if record := reader.check(raw, number):
                    self._take(record, number)
                if self.end:
                    reader.read()  # refuses whatever follows
                # The rest of a line that is being written must not pass for a line.
                if self.end or reader.is_past_limit or not raw.endswith(b"\n"):
                    return False
            room -= len(raw)
            if room < 0:
                break
        if glanced:
            self.latest = reader.check(*glanced) or self.latest
        return room < 0

    def _take(self, record: Record, line: int) -> None:
        self.latest = record
        event = record["event"]
        self.total_iterations = record["total_iterations"] or self.total_iterations
        if event == "metrics":
            metrics = record["metrics"]
            shape = record["stage"], record["scope"], *metrics
            if shape not in self._tables:
                self._tables[shape] = struct.Struct(f"={_WHOLE_FIELDS}q{1 + len(metrics)}d").pack, bytearray()
            pack, table = self._tables[shape]
            counters = record["iteration"], record["step"], record["epoch"], record["time"]
            table += pack(line, *counters, *metrics.values())
        elif event == "params":
            self.params.update(record["params"])
        elif event == "checkpoint":
            self.checkpoint = record["path"]
        elif event == "artifact":
            self.artifacts += 1

    def _columns(self) -> Iterator[Column]:
        parts: dict[SeriesKey, list[Column]] = {}
        for (stage, scope, *names), (_, table) in self._tables.items():
            wholes, floats = array("q", table), array("d", table)
            width = _WHOLE_FIELDS + 1 + len(names)
            line, iteration, step, epoch = (wholes[index::width] for index in range(_WHOLE_FIELDS))
            rows = Rows(line, iteration, step, epoch, floats[_WHOLE_FIELDS::width])
            for index, name in enumerate(names, _WHOLE_FIELDS + 1):
                key = stage, name, scope
                parts.setdefault(key, []).append(Column(key, rows, floats[index::width]))
        self._tables.clear()
        merged: dict[tuple[int, ...], tuple[list[int], Rows]] = {}
        for key, columns in parts.items():
            if len(columns) == 1:
                yield columns[0]
                continue
            # This metric was logged beside varying others, so it is in several tables: restore its order.
            tables = tuple(id(column.rows) for column in columns)
            if tables not in merged:
                lines = [line for column in columns for line in column.rows.line]
                order = sorted(range(len(lines)), key=lines.__getitem__)
                fields = zip(*(column.rows for column in columns), strict=True)
                merged[tables] = order, Rows(*(_gather(field, order) for field in fields))
            order, rows = merged[tables]
            yield Column(key, rows, _gather(tuple(column.values for column in columns), order))


def _gather(parts: tuple[array[Any], ...], order: list[int]) -> array[Any]:
    joined = array(parts[0].typecode, b"".join(parts))
    return array(joined.typecode, [joined[index] for index in order])
