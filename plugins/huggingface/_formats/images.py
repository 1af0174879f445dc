"""Image files, labelled by their folders or described by a metadata file."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

import pyarrow as pa

from trainhooks.streams import Piece, Source

from .._io.files import TABLE_BYTES, File, digest, look_at, reader_threads
from .._options import Options
from .media import MEDIA_TYPE
from .names import format_of
from .schemas import widest

PIECE_IMAGES = 64

_METADATA = re.compile(r"metadata\.(csv|jsonl|parquet)")

OpenTable = Callable[[Sequence[File], Options], Source]


class _Images(Piece):
    def __init__(self, files: Sequence[File], facts: pa.Table, schema: pa.Schema) -> None:
        self._files, self._facts, self._schema = files, facts, schema
        self.name, self.rows, self.nbytes = files[0].name, len(files), sum(file.size for file in files)

    def tables(self) -> Iterator[pa.Table]:
        arrays = [
            pa.array(map(_image, self._files), MEDIA_TYPE) if name == "image" else self._facts[name]
            for name in self._schema.names
        ]
        yield pa.Table.from_arrays(arrays, schema=self._schema)


def _image(file: File) -> dict[str, object]:
    content = file.fetch(0, file.size) if file.size else b""
    file.refuse_pointer(content)
    return {"bytes": content, "path": PurePath(file.name).name}


def open_images(
    files: Sequence[File], beside: Sequence[File], options: Options, open_table: OpenTable
) -> Source:
    threads = reader_threads(any(file.remote for file in files))
    look_at(files, lambda file: file.size, threads if files[0].remote else 1)
    described = [file for file in beside if _METADATA.fullmatch(_path(file).name)]
    files, facts = (
        _described(files, described, beside, open_table) if described else (files, _labels(files, beside))
    )
    schema = widest([("the images", facts.schema.insert(0, pa.field("image", MEDIA_TYPE)))], options.columns)
    pieces, start, nbytes = [], 0, 0
    for stop, file in enumerate(files, 1):
        nbytes += file.size
        if nbytes >= TABLE_BYTES or stop - start == PIECE_IMAGES or stop == len(files):
            # Taken, not sliced: a slice would be pickled with the whole table.
            own = facts.take(list(range(start, stop))) if facts.num_columns else facts
            pieces.append(_Images(files[start:stop], own, schema))
            start, nbytes = stop, 0
    identity = digest([(_path(file).name, file.size) for file in files], facts.to_pydict())
    return Source(pieces, identity, schema, threads)


def _path(file: File) -> PurePath:
    return PurePath(file.name)


def _labels(files: Sequence[File], beside: Sequence[File]) -> pa.Table:
    """Each folder's number among the sorted names. All splits count, so that they agree."""
    from datasets.data_files import SPLIT_KEYWORDS

    depths = {len(_path(file).parts) for file in files}
    images = map(_path, [*files, *(file for file in beside if format_of(file.name) == "imagefolder")])
    names = sorted({path.parent.name for path in images if len(path.parts) in depths})
    splits = {word for words in SPLIT_KEYWORDS.values() for word in words}
    if len(depths) > 1 or len(names) < 2 or splits.issuperset(map(str.lower, names)):
        return pa.table({})
    numbers = {name: number for number, name in enumerate(names)}
    return pa.table({"label": [numbers[_path(file).parent.name] for file in files]})


def _described(
    files: Sequence[File], metadata: Sequence[File], beside: Sequence[File], open_table: OpenTable
) -> tuple[Sequence[File], pa.Table]:
    """The images that the metadata names under `file_name`, and its other columns."""
    chosen, known = {_path(file): file for file in files}, set(map(_path, beside))
    source = open_table(metadata, Options())
    folders = {file.name: _path(file).parent for file in metadata}
    named, tables = [], []
    for piece in source.pieces:
        for table in piece.tables():
            if "file_name" not in table.schema.names:
                raise ValueError(f"{piece.name} needs a column file_name, with the path of each image.")
            paths = [
                folders[piece.name] / posixpath.normpath(str(name).replace("\\", "/"))
                for name in table["file_name"].to_pylist()
            ]
            if missing := [path for path in paths if path not in known]:
                raise FileNotFoundError(f"{piece.name} names {missing[0].name}, which is not in its folder.")
            named += [chosen[path] for path in paths if path in chosen]
            tables.append(table.filter([path in chosen for path in paths]).drop_columns("file_name"))
    if not named:
        return files, pa.table({})
    return named, pa.concat_tables(tables).combine_chunks()
