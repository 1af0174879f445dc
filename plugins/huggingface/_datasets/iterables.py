"""An `IterableDataset` as pieces, split only where its rows are known to stay the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from datasets import Features, IterableDataset
from datasets.table import table_cast

from trainhooks import ConfigError, get_logger
from trainhooks.streams import Piece, Source

from .._formats.media import Media
from .._formats.parquet import Shard, read_footers, row_groups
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
    media: Media | None
    tokens: Any


class IterableSource(Source):
    def __init__(
        self,
        dataset: IterableDataset,
        opener: Opener,
        earlier: IterableSource | None = None,
    ) -> None:
        self._dataset, self._opener, columns = dataset, opener, opener.options.columns
        self._epoch, self._latest = dataset.epoch, self
        self._footers: dict[tuple[str, tuple[str, ...] | None], Shard] = earlier._footers if earlier else {}
        features, tokens = dataset.features, internals.tokens(dataset)
        schema = features and widest([("the dataset", features.arrow_schema)], columns)
        output = _Output(features, columns, schema or None, Media.in_features(features, tokens), tokens)

        tree = internals.prepared(dataset)
        reason = "it has loaded state" if internals.has_loaded_state(dataset) else internals.obstacle(tree)
        pieces: list[Piece]
        if reason is None:
            parts = internals.split(tree, columns, self._split_leaf)
            pieces = [_Branch(step, name, stored, output) for step, name, stored in parts]
        else:
            pieces = [_Whole(internals.copy_of(dataset), output)]
            if earlier is None:
                log.info(
                    "the dataset is read in one task, since a split could change its rows", reason=reason
                )
        if opener.options.cache and earlier is None and (reason or not all(part[2] for part in parts)):
            log.warning("cache= does not cover the files that the datasets library reads itself")
        # A user's functions need not be safe to call from several threads.
        ours = reason is None and not any(internals.runs_python(step) for step, _, _ in parts)
        threads = reader_threads(any(shard.file.remote for shard in self._footers.values())) if ours else 1
        identity = earlier.identity if earlier else self._hash(compiled=False)
        code = earlier.code if earlier else self._hash(compiled=True)
        super().__init__(pieces, identity, output.schema, threads, code)

    def current(self, world_size: int) -> Source:
        """A dataset changes with `set_epoch`."""
        if world_size > 1 and internals.is_split_by_node(self._dataset):
            raise ConfigError(
                "The dataset has been through split_dataset_by_node, and a stream shares rows among ranks "
                "itself, so rows would be lost. Pass the whole dataset to read_dataset."
            )
        if self._latest._epoch != self._dataset.epoch:
            self._latest = IterableSource(self._dataset, self._opener, self)
        return self._latest

    def _hash(self, *, compiled: bool) -> str:
        tree = internals.definition(self._dataset)
        steps = [
            (type(step).__name__, describe(internals.settings(step), compiled=compiled))
            for step in internals.walk(tree)
        ]
        return digest(steps, sorted(shard.fingerprint for shard in self._footers.values()))

    def _split_leaf(self, leaf: Any, columns: Sequence[str] | None) -> list[tuple[Any, str, Piece | None]]:
        """Parquet goes to our own reader, which splits by row group and bounds its retries."""
        parquet = internals.plain_parquet(leaf)
        if parquet is None:
            return [(shard, safe_name(file) or "the dataset", None) for shard, file in internals.shards(leaf)]
        builder, files = parquet
        features = builder.info.features
        wanted = tuple(name for name in features if name in (columns or [name])) or tuple(features)
        unread = list(dict.fromkeys(url for url, _ in files if (url, wanted) not in self._footers))
        opened = [self._opener.file(url, builder.storage_options, builder.token) for url in unread]
        self._footers.update(
            zip([(url, wanted) for url in unread], read_footers(opened, wanted), strict=True)
        )
        schema = Features({name: features[name] for name in wanted}).arrow_schema
        # The library refuses a file with columns that the first lacks, unless columns were chosen.
        allowed = None if builder.config.columns else set(features)
        parts: list[tuple[Any, str, Piece | None]] = []
        for url, chosen in files:
            shard = self._footers[url, wanted]
            if allowed is not None and (
                extra := [name for name in shard.schema.names if name not in allowed]
            ):
                raise ValueError(
                    f"{shard.file.name} has a column {extra[0]!r} that the dataset's features lack. Pass "
                    "features= to load_dataset, or give read_dataset the files themselves."
                )
            for piece in row_groups(shard, chosen=chosen):
                stored = _Cast(piece, schema)
                parts.append((internals.leaf_of(stored.tables), piece.name, stored))
        return parts


class _Cast(Piece):
    """Parquet rows in the dataset's features, cast as the library does it."""

    def __init__(self, piece: Piece, schema: pa.Schema) -> None:
        self._piece, self._schema = piece, schema
        self.name, self.rows, self.nbytes = piece.name, piece.rows, piece.nbytes

    def joined(self, following: Piece) -> Piece | None:
        # Pieces share their schema object only if they come from one leaf, and so have the same steps.
        if not isinstance(following, _Cast) or following._schema is not self._schema:
            return None
        both = self._piece.joined(following._piece)
        return both and _Cast(both, self._schema)

    def tables(self) -> Iterator[pa.Table]:
        for table in self._piece.tables():
            yield pa.Table.from_arrays(
                [self._column(table, field) for field in self._schema], schema=self._schema
            )

    def _column(self, table: pa.Table, field: pa.Field) -> Any:
        if table.schema.get_field_index(field.name) < 0:
            return pa.nulls(table.num_rows, field.type)
        if table[field.name].type == field.type:
            return table[field.name]
        try:
            return table_cast(table.select([field.name]), pa.schema([field], self._schema.metadata))[0]
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise ValueError(
                f"Column {field.name!r} of {self.name} does not fit the dataset's features: {error}"
            ) from error


class _Branch(Piece):
    """The dataset's steps over one shard or row group."""

    def __init__(self, tree: Any, name: str, stored: Piece | None, output: _Output) -> None:
        self._tree, self.name, self._stored, self._output = tree, name, stored, output
        if stored is not None and internals.keeps_count(tree):
            self.rows = stored.rows
        if stored is not None and not internals.runs_python(tree):
            self.nbytes = stored.nbytes

    @property
    def weight(self) -> int:
        return 1 if self._stored is None else self._stored.weight

    def joined(self, following: Piece) -> Piece | None:
        # Not under Python steps: the types that they give can depend on which rows are read together.
        if not isinstance(following, _Branch) or internals.runs_python(self._tree):
            return None
        both = self._stored and following._stored and self._stored.joined(following._stored)
        return both and _Branch(internals.with_leaf(self._tree, both.tables), self.name, both, self._output)

    def tables(self) -> Iterator[pa.Table]:
        return _run(internals.fresh(self._tree), self._output, self.name, splittable=True)


class _Whole(Piece):
    name = "the dataset"

    def __init__(self, dataset: IterableDataset, output: _Output) -> None:
        self._dataset, self._output = dataset, output

    def tables(self) -> Iterator[pa.Table]:
        tree = internals.prepared(self._dataset, keep_state=internals.has_loaded_state(self._dataset))
        return _run(tree, self._output, self.name, splittable=False)


def _run(tree: Any, output: _Output, name: str, *, splittable: bool) -> Iterator[pa.Table]:
    tables = internals.arrow_tables(tree, splittable=splittable)
    if tables is None:
        yield from tables_from_rows(
            internals.python_rows(tree), output.features, output.columns, output.tokens
        )
        return
    for table in _merge_small(tables):
        table = conform(table, output.schema or widest([(name, table.schema)], output.columns), name)
        yield output.media.embed(table) if output.media else table


def _merge_small(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Some steps give a table, or a chunk, for each row, which makes everything after them slow."""
    held: list[pa.Table] = []
    rows = 0
    for table in tables:
        held.append(table)
        rows += table.num_rows
        if rows >= SMALL_TABLE_ROWS or table.get_total_buffer_size() > 1 << 20:
            yield pa.concat_tables(held, promote_options="permissive").combine_chunks()
            held, rows = [], 0
    if held:
        yield pa.concat_tables(held, promote_options="permissive").combine_chunks()
