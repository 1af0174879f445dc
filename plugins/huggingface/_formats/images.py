"""Image files, labelled by their folders or described by a metadata file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa

from trainhooks import get_logger
from trainhooks.streams import Source

from .._io.files import TABLE_BYTES, File, digest_text, look_at, reader_threads
from .._options import Options
from .labels import class_numbers
from .media import MEDIA_TYPE
from .pieces import FunctionPiece
from .schemas import widest

log = get_logger(__name__)

PIECE_IMAGES = 64
FILE_COST = 8 << 10  # added to an image's bytes, or a shuffle of tiny ones would first open 100,000 files
METADATA_FILES = ("/metadata.csv", "/metadata.jsonl", "/metadata.parquet")


def open_images(
    files: Sequence[File], beside: Sequence[File], metadata: Source | None, options: Options
) -> Source:
    found = [file for file in files if file.format in ("imagefolder", None)]
    if not found:
        raise ValueError(f"{files[0].name} is not an image. Leave format= out.")
    images, facts = _described(found, beside, metadata) if metadata else _labelled(found, beside)
    if len(images) < len(found):
        reason = "the metadata does not name them" if metadata else "they lie in no class's folder"
        left_out = {file.name for file in found} - {file.name for file in images}
        log.warning(f"images are left out, since {reason}", count=len(left_out), first=min(left_out))
    threads = reader_threads(images)
    look_at([file for file in images if file.remote], lambda file: file.size, threads)
    sizes = [file.size for file in images]
    schema = widest([("the images", facts.schema.insert(0, pa.field("image", MEDIA_TYPE)))], options.columns)
    pieces = []
    start = 0
    nbytes = 0
    for stop, size in enumerate(sizes, 1):
        nbytes += size
        if nbytes >= TABLE_BYTES or stop - start == PIECE_IMAGES or stop == len(images):
            # Copied, since a slice would be pickled with the whole column.
            own = {name: pa.concat_arrays(facts[name][start:stop].chunks) for name in facts.column_names}
            read = partial(_tables, images[start:stop], own, schema)
            pieces.append(
                FunctionPiece(read, images[start].name, stop - start, nbytes + FILE_COST * (stop - start))
            )
            start = stop
            nbytes = 0
    listing = ", ".join(
        f"({file.name.rpartition('/')[2]!r}, {size})" for file, size in zip(images, sizes, strict=True)
    )
    identity = digest_text(f"([{listing}], {facts.to_pydict()})")
    # Release 0.1.0 found no labels in nested folders.
    return Source(pieces, identity, schema, threads, former_identity=digest_text(f"([{listing}], {{}})"))


def _tables(files: Sequence[File], facts: Mapping[str, pa.Array], schema: pa.Schema) -> Iterator[pa.Table]:
    arrays = [
        pa.array(map(_image, files), MEDIA_TYPE) if name == "image" else facts[name] for name in schema.names
    ]
    yield pa.Table.from_arrays(arrays, schema=schema)


def _image(file: File) -> dict[str, object]:
    content = file.fetch(0, file.size)
    file.refuse_pointer(content)
    return {"bytes": content, "path": file.name.rpartition("/")[2]}


def _labelled(files: Sequence[File], beside: Sequence[File]) -> tuple[Sequence[File], pa.Table]:
    """The images that have a class, with its number; or all, where there are no classes."""
    folders = [file.name.rpartition("/")[0] for file in files]
    others = {
        file.name.rpartition("/")[0]
        for file in beside
        if file.format == "imagefolder" or file.name.endswith("/")
    }
    numbers = class_numbers(set(folders), others)
    labels = [numbers[folder] for folder in folders if folder in numbers]
    if 2 * len(labels) <= len(files):
        return files, pa.table({})
    labelled = [file for file, folder in zip(files, folders, strict=True) if folder in numbers]
    return labelled, pa.table({"label": labels})


def _described(
    files: Sequence[File], beside: Sequence[File], metadata: Source
) -> tuple[Sequence[File], pa.Table]:
    """The images that the metadata names under `file_name`, and its other columns."""
    chosen = {os.path.normpath(file.name): file for file in files}
    known = {os.path.normpath(file.name) for file in beside}
    named = []
    tables = []
    for piece in metadata.pieces:
        for table in piece.tables():
            if "file_name" not in table.schema.names:
                raise ValueError(f"{piece.name} needs a column file_name, with the path of each image.")
            written = [str(name).replace("\\", "/") for name in table["file_name"].to_pylist()]
            paths = [os.path.normpath(os.path.join(piece.name, "..", name)) for name in written]
            missing = [name for name, path in zip(written, paths, strict=True) if path not in known]
            if missing:
                raise FileNotFoundError(f"{piece.name} names {missing[0]}, which is not in its folder.")
            named += [chosen[path] for path in paths if path in chosen]
            tables.append(table.filter([path in chosen for path in paths]).drop_columns("file_name"))
    return (named, pa.concat_tables(tables).combine_chunks()) if named else (files, pa.table({}))
