"""WebDataset: tar archives in which neighbouring files of one name, such as 7.jpg and 7.cls, make a row."""

import json
import posixpath
import tarfile
from collections.abc import Iterator
from functools import cache
from typing import Any

import pyarrow as pa

from .._io.decoding import decompressed
from .._io.files import File
from .._json_type import JSON_VALUES
from .media import MEDIA_TYPE
from .sequential import SAMPLE_BYTES, Format

KEY = "__key__"
MAX_SAMPLE_BYTES = 512 << 20


class WebDataset(Format):
    def parse(self, file: File) -> Iterator[pa.Table]:
        rows: list[dict[str, Any]] = []
        nbytes = 0
        seen: dict[str, set[str]] = {}  # the columns of each key so far
        for member, content in _members(file):
            folder, name = posixpath.split(member.name)
            stem, _, column = name.partition(".")
            if not stem or not column:  # such as the ._ files that macOS adds
                continue
            key = posixpath.join(folder, stem)
            if not rows or rows[-1][KEY] != key:
                if column not in seen.get(key, [column]):
                    raise ValueError(
                        f"In {file.name}, {member.name} lies apart from the other files of its sample, and "
                        "they must be together. Pack the archive again with tar --sort=name."
                    )
                if nbytes > SAMPLE_BYTES:
                    yield _table(rows)
                    rows = []
                    nbytes = 0
                rows.append({KEY: key})
            if column in rows[-1]:
                raise ValueError(f"{file.name} holds {member.name} twice. Give each sample its own name.")
            seen.setdefault(key, set()).add(column)
            wanted = self.options.wants(column)
            nbytes += tarfile.BLOCKSIZE + (member.size if wanted else 0)
            if nbytes > MAX_SAMPLE_BYTES:
                raise ValueError(
                    f"{member.name} in {file.name} takes its sample past the limit of "
                    f"{MAX_SAMPLE_BYTES >> 20} MB. Leave its column out with columns=."
                )
            try:
                rows[-1][column] = _decoded(content.read(), _type_of(column), member.name) if wanted else None
            except (ValueError, RecursionError, tarfile.TarError) as error:
                raise ValueError(
                    f"Cannot read {file.name} as a tar archive, at {member.name}: {error}"
                ) from error
        if rows:
            yield _table(rows)


def _members(file: File) -> Iterator[tuple[tarfile.TarInfo, Any]]:
    """Each file, and its content as a stream."""
    try:
        with decompressed(file) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                if member.isfile():
                    yield member, archive.extractfile(member)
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
