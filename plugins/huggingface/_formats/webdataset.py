"""WebDataset: tar archives in which neighbouring files of one name, such as 7.jpg and 7.cls, make a row."""

from __future__ import annotations

import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import pyarrow as pa

from .._io.files import TABLE_BYTES, File
from .._json_type import JSON_VALUES
from .._options import Options
from .media import MEDIA_TYPE
from .schemas import conform, widest
from .sequential import SAMPLE_BYTES, Scan, check_no_new_column, scan_tables

KEY = "__key__"


class WebDataset:
    option_names: Sequence[str] = ()

    def __init__(self, options: Options) -> None:
        self._options = options

    def scan(self, file: File, limit: int) -> Scan:
        return scan_tables(self._parsed(file, SAMPLE_BYTES), limit)

    def schema(self, scans: Sequence[tuple[str, Scan]], complete: bool) -> pa.Schema:
        return widest([(name, one) for name, scan in scans for one in scan.found], self._options.columns)

    def tables(self, file: File, layout: None, schema: pa.Schema) -> Iterator[pa.Table]:
        for table in self._parsed(file, TABLE_BYTES):
            check_no_new_column(table.schema.names, schema, self._options, file.name)
            yield conform(table, schema, file.name)

    def _parsed(self, file: File, table_bytes: int) -> Iterator[pa.Table]:
        rows: list[dict[str, Any]] = []
        nbytes = 0
        for path, content in _members(file):
            folder, name = posixpath.split(path)
            stem, _, column = name.partition(".")
            if not stem or not column:  # such as the ._ files that macOS adds
                continue
            key = posixpath.join(folder, stem)
            if not rows or rows[-1][KEY] != key:
                if nbytes > table_bytes:
                    yield _table(rows)
                    rows, nbytes = [], 0
                rows.append({KEY: key})
            if column in rows[-1]:
                raise ValueError(f"{file.name} holds {path} twice. Give each sample its own name.")
            wanted = column in (self._options.columns or [column])
            try:
                rows[-1][column] = _decoded(content, _type_of(column), path) if wanted else None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"Cannot decode {path} in {file.name}: {error}") from error
            nbytes += len(content) + tarfile.BLOCKSIZE
        if rows:
            yield _table(rows)


def _members(file: File) -> Iterator[tuple[str, bytes]]:
    try:
        with file.decompressed() as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                if member.isfile() and (content := archive.extractfile(member)):
                    yield member.name, content.read()
                elif not member.isdir():
                    raise tarfile.ReadError(f"{member.name} is a link; pack with --hard-dereference -h")
            # tarfile takes a missing or damaged header for the end, which two empty blocks should mark.
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it is cut short or damaged")
    except tarfile.TarError as error:
        raise ValueError(f"Cannot read {file.name} as a tar archive: {error}") from error


@cache
def _type_of(column: str) -> pa.DataType:
    from datasets.packaged_modules.webdataset.webdataset import WebDataset as Known

    suffix = column.rpartition(".")[2].lower()
    if suffix in (*Known.IMAGE_EXTENSIONS, *Known.AUDIO_EXTENSIONS, *Known.VIDEO_EXTENSIONS):
        return MEDIA_TYPE
    types = {Known.DECODERS["txt"]: pa.string(), int: pa.int64(), json.loads: JSON_VALUES}
    return types.get(Known.DECODERS.get(suffix), pa.binary())


def _decoded(content: bytes, kind: pa.DataType, path: str) -> Any:
    if kind == MEDIA_TYPE:
        return {"bytes": content, "path": path}
    if kind == JSON_VALUES:
        return json.dumps(json.loads(content))
    if kind == pa.string():
        return content.decode("utf-8-sig")
    return int(content) if kind == pa.int64() else content


def _table(rows: list[dict[str, Any]]) -> pa.Table:
    types = {name: pa.string() if name == KEY else _type_of(name) for row in rows for name in row}
    return pa.Table.from_pylist(rows, pa.schema(types))
