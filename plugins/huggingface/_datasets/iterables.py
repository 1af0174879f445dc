"""An `IterableDataset` as pieces, split only where its rows are known to stay the same."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
from datasets import Features, IterableDataset
from datasets.table import table_cast

from trainhooks import ConfigError, get_logger
from trainhooks.streams import Piece, Source

from .._formats.media import with_media_bytes
from .._formats.parquet import Shard, read_footers, row_groups
from .._formats.pieces import FunctionPiece
from .._formats.schemas import conform, widest
from .._io.files import digest, reader_threads, safe_name
from .._io.urls import Opener
from . import internals
from .fingerprint import describe
from .rows import tables_from_rows

log = get_logger(__name__)

SMALL_TABLE_ROWS = 256


@dataclass(frozen=True)
class _Output:
    """What all pieces of one dataset deliver."""

    features: Features | None
    columns: Sequence[str] | None
    schema: pa.Schema | None
    tokens: Any = field(repr=False)

    def run(self, tree: Any, name: str, *, splittable: bool) -> Iterator[pa.Table]:
        tables = internals.arrow_tables(tree, splittable=splittable)
        if tables is None:
            yield from tables_from_rows(internals.python_rows(tree), self.features, self.columns, self.tokens)
            return
        for table in _merge_small(tables):
            table = conform(table, self.schema or widest([(name, table.schema)], self.columns), name)
            yield with_media_bytes(table, self.features, self.tokens)

    def run_whole(self, dataset: IterableDataset) -> Iterator[pa.Table]:
        tree = internals.prepared(dataset, keep_state=internals.has_loaded_state(dataset))
        return self.run(tree, "the dataset", splittable=False)


def open_iterable(dataset: IterableDataset, opener: Opener) -> Source:
    source = _IterableSource(dataset, opener)
    parts = [piece for piece in source.pieces if isinstance(piece, _Branch)]
    if opener.options.cache and not (parts and all(part.stored for part in parts)):
        log.warning("cache= does not cover the files that the datasets library reads itself")
    return source


class _IterableSource(Source):
    def __init__(self, dataset: IterableDataset, opener: Opener) -> None:
        self._dataset = dataset
        self._opener = opener
        self._footers: dict[tuple[str, tuple[str, ...]], Shard] = {}
        self._epoch = dataset.epoch
        features = dataset.features
        schema = (
            widest([("the dataset", features.arrow_schema)], opener.options.columns) if features else None
        )
        self._output = _Output(features, opener.options.columns, schema, internals.tokens(dataset))
        pieces = self._split()
        # A user's functions need not be safe to call from several threads.
        is_ours = all(
            isinstance(piece, _Branch) and not internals.runs_python(piece.tree) for piece in pieces
        )
        threads = reader_threads([shard.file for shard in self._footers.values()]) if is_ours else 1
        super().__init__(pieces, self._hash(compiled=False), schema, threads, code=self._hash(compiled=True))
        self._latest = self

    def current(self, world_size: int) -> Source:
        """A dataset changes with `set_epoch`."""
        if world_size > 1 and internals.is_split_by_node(self._dataset):
            raise ConfigError(
                "The dataset has been through split_dataset_by_node, and a stream shares rows among ranks "
                "itself, so rows would be lost. Pass the whole dataset to read_dataset."
            )
        if self._latest._epoch != self._dataset.epoch:
            self._latest = copy(self)
            self._latest._epoch = self._dataset.epoch
            self._latest.pieces = self._split()
        return self._latest

    def _split(self) -> list[Piece]:
        dataset = self._dataset
        tree = internals.prepared(dataset)
        reason = "it has loaded state" if internals.has_loaded_state(dataset) else internals.obstacle(tree)
        if reason is None:
            parts = internals.split(tree, self._output.columns, self._split_leaf)
            return [_Branch(*part, self._output) for part in parts]
        if dataset.epoch == self._epoch:  # and not again in each later one
            log.info("the dataset is read in one task, since a split could change its rows", reason=reason)
        return [FunctionPiece(partial(self._output.run_whole, internals.copy_of(dataset)))]

    def _hash(self, *, compiled: bool) -> str:
        steps = [
            (type(step).__name__, describe(internals.settings(step), compiled=compiled))
            for step in internals.walk(internals.definition(self._dataset))
        ]
        return digest(steps, sorted(shard.fingerprint for shard in self._footers.values()))

    def _split_leaf(self, leaf: Any, columns: Sequence[str] | None) -> list[internals.Part]:
        """Parquet goes to our own reader, which splits by row group and bounds its retries."""
        parquet = internals.plain_parquet(leaf)
        if parquet is None:
            return [(shard, safe_name(file) or "the dataset", None) for shard, file in internals.shards(leaf)]
        builder, files = parquet
        features = builder.info.features
        wanted = tuple(name for name in features if name in (columns or [name])) or tuple(features)
        unread = list(dict.fromkeys((url, wanted) for url, _ in files if (url, wanted) not in self._footers))
        opened = [self._opener.file(url, builder.storage_options, builder.token) for url, _ in unread]
        self._footers.update(zip(unread, read_footers(opened, wanted, {}), strict=True))
        cast = partial(_cast, Features({name: features[name] for name in wanted}).arrow_schema)
        parts: list[internals.Part] = []
        for url, chosen in files:
            shard = self._footers[url, wanted]
            extra = [name for name in shard.schema.names if name not in features]
            # The library refuses a file with columns that the first lacks, unless columns were chosen.
            if extra and not builder.config.columns:
                raise ValueError(
                    f"{shard.file.name} has a column {extra[0]!r} that the dataset's features lack. Pass "
                    "features= to load_dataset, or give read_dataset the files themselves."
                )
            parts += [
                (internals.leaf_of(piece), piece.name, piece) for piece in row_groups(shard, cast, chosen)
            ]
        return parts


def _cast(schema: pa.Schema, table: pa.Table, origin: str) -> pa.Table:
    """Parquet rows in the dataset's features, cast as the library does it."""
    for at, stored in enumerate(table.schema):
        wanted = schema.field(stored.name)
        try:
            if stored.type != wanted.type:
                column = table_cast(table.select([at]), pa.schema([wanted], schema.metadata))[0]
                table = table.set_column(at, wanted, column)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise ValueError(
                f"Column {stored.name!r} of {origin} does not fit the dataset's features: {error}"
            ) from error
    return conform(table, schema, origin)


class _Branch(Piece):
    """The dataset's steps over one shard, or over the Parquet rows that are `stored`."""

    def __init__(self, tree: Any, name: str, stored: Piece | None, output: _Output) -> None:
        self.tree = tree
        self.name = name
        self.stored = stored
        self._output = output
        self.rows = stored.rows if stored and internals.keeps_count(tree) else None
        self.nbytes = stored.nbytes if stored and not internals.runs_python(tree) else None

    @property
    def weight(self) -> int:
        return self.stored.weight if self.stored else 1

    def joined(self, following: Piece) -> Piece | None:
        # Not under Python steps: the types that they give can depend on which rows are read together.
        if not isinstance(following, _Branch) or internals.runs_python(self.tree):
            return None
        both = self.stored and following.stored and self.stored.joined(following.stored)
        return both and _Branch(internals.with_leaf(self.tree, both), self.name, both, self._output)

    def tables(self) -> Iterator[pa.Table]:
        return self._output.run(internals.fresh(self.tree), self.name, splittable=True)


def _merge_small(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Some steps give a table, or a chunk, for each row, which makes everything after them slow."""
    held: list[pa.Table] = []
    rows = 0
    for table in tables:
        held.append(table)
        rows += table.num_rows
        if rows >= SMALL_TABLE_ROWS or table.get_total_buffer_size() > 1 << 20:
            yield pa.concat_tables(held, promote_options="permissive").combine_chunks()
            held = []
            rows = 0
    if held:
        yield pa.concat_tables(held, promote_options="permissive").combine_chunks()
