"""Every use of a private part of the `datasets` library. The tests of the rule pin them.

An `IterableDataset` is a tree of steps, with readers of files or generators at its leaves.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, IterableDataset, List, Value
from datasets import iterable_dataset as steps
from datasets.arrow_writer import TypedSequence
from datasets.load import import_main_class
from datasets.packaged_modules import _PACKAGED_DATASETS_MODULES
from datasets.packaged_modules.parquet.parquet import Parquet
from datasets.utils.sharding import _split_gen_kwargs

from trainhooks.streams import Piece

Step = Any
Part = tuple[Step, str, Piece | None]  # a tree, its name, and what its leaf reads if we read it
Leaves = Callable[[Step, Sequence[str] | None], list[Part]]

_LEAVES = steps.ArrowExamplesIterable, steps.ExamplesIterable
_MAPS = steps.MappedExamplesIterable, steps.FilteredExamplesIterable
_Rebatch = steps.RebatchedArrowExamplesIterable
_Format = steps.FormattedExamplesIterable
_Select = steps.SelectColumnsIterable
_Concatenation = steps.VerticallyConcatenatedMultiSourcesExamplesIterable


def builder_class(name: str) -> Any:
    """`load_dataset_builder` would list the files again, and count a download."""
    return import_main_class(_PACKAGED_DATASETS_MODULES[name][0])


def row_numbers(dataset: Dataset, span: range) -> np.ndarray[Any, Any] | None:
    """Where these rows lie in `dataset.data` after a shuffle, select or filter; None without one."""
    indices = dataset._indices
    return None if indices is None else indices.table.column(0).slice(span.start, len(span)).to_numpy()


def encode_column(values: list[Any], feature: Any) -> tuple[pa.Array, Any]:
    """The values as Arrow, and their feature if they may be media."""
    inner = feature
    while isinstance(inner, List):
        inner = inner.feature
    if (feature is None or isinstance(inner, Value)) and _starts_plain(values):
        try:
            return pa.array(values, feature and Features({"": feature}).arrow_schema.types[0]), None
        except (pa.ArrowException, TypeError):
            pass
    # Images, tensors and the like need the library's slower encoding.
    values = _without_scalar_arrays(values)
    if feature is not None:
        values = Features({"": feature}).encode_column(values, "")
    typed = TypedSequence(values, type=feature)
    return pa.array(typed), typed.get_inferred_type() if feature is None else feature


def _starts_plain(value: Any) -> bool:
    if isinstance(value, list):
        return _starts_plain(next((one for one in value if one is not None), None))
    if isinstance(value, dict):
        return all(map(_starts_plain, value.values()))
    return not isinstance(value, np.ndarray) or value.ndim == 1


def _without_scalar_arrays(value: Any) -> Any:
    """An array or a tensor without dimensions is a number, of which Arrow would make a list."""
    if isinstance(value, list):
        return [_without_scalar_arrays(one) for one in value]
    if isinstance(value, dict):
        return {key: _without_scalar_arrays(one) for key, one in value.items()}
    return np.asarray(value)[()] if getattr(value, "ndim", None) == 0 else value


def tokens(dataset: IterableDataset) -> Mapping[str, Any]:
    return dict(dataset._token_per_repo_id)


def is_split_by_node(dataset: IterableDataset) -> bool:
    return dataset._distributed is not None and dataset._distributed.world_size > 1


def has_loaded_state(dataset: IterableDataset) -> bool:
    return bool(dataset._starting_state_dict)


def definition(dataset: IterableDataset) -> Step:
    """The tree as the user built it, whatever the epoch."""
    return dataset._ex_iterable


def prepared(dataset: IterableDataset, *, keep_state: bool = False) -> Step:
    """A private copy of the tree that iterating the dataset runs, with its epoch and features applied."""
    dataset = copy_of(dataset)
    tree = dataset._prepare_ex_iterable_for_iteration(batch_size=1 if keep_state else 1024)
    if type(tree) is _Format:
        tree.formatting = None  # how rows are presented is no part of the data
    return tree if keep_state else fresh(tree)


def copy_of(dataset: IterableDataset) -> IterableDataset:
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset), _ex_iterable=fresh(dataset._ex_iterable), _epoch=dataset.epoch)
    return twin


def children(step: Step) -> list[Step]:
    return [step.ex_iterable] if hasattr(step, "ex_iterable") else list(getattr(step, "ex_iterables", ()))


def fresh(step: Step) -> Step:
    """A copy that records no progress: recording is slow, and would be shared between readers."""
    step = copy(step)
    step._state_dict = None
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = fresh(step.ex_iterable)
    elif hasattr(step, "ex_iterables"):
        step.ex_iterables = [fresh(child) for child in step.ex_iterables]
    return step


def walk(step: Step) -> Iterator[Step]:
    yield step
    for child in children(step):
        yield from walk(child)


def settings(step: Step) -> dict[str, Any]:
    """What a step was told to do, without its inputs, its progress or any secret."""
    left_out = ("ex_iterable", "token", "max_num_running", "generate_more")
    return {name: value for name, value in vars(step).items() if not name.startswith(("_", *left_out))}


def obstacle(tree: Step) -> str | None:
    """Why reading each leaf's shards apart might give other rows. Only known steps are trusted."""
    for step in walk(tree):
        kind = type(step)
        if kind in _MAPS:
            verb = "filter" if kind is steps.FilteredExamplesIterable else "map"
            if step.with_indices:
                return f"a {verb} depends on each row's index"
            if step.batched:
                return f"a batched {verb} may depend on which rows share a batch"
        elif kind not in (*_LEAVES, _Rebatch, _Format, _Select, _Concatenation):
            return f"its {kind.__name__.removesuffix('ExamplesIterable')} step works across shards"
    return None


def keeps_count(tree: Step) -> bool:
    """Whether a tree without obstacles gives one row for each row of its leaves."""
    maps = [step for step in walk(tree) if type(step) in _MAPS]
    return not any(type(step) is steps.FilteredExamplesIterable or step.iter_arrow for step in maps)


def runs_python(tree: Step) -> bool:
    return any(type(step) in _MAPS or (type(step) in _LEAVES and not _is_ours(step)) for step in walk(tree))


def split(step: Step, columns: Sequence[str] | None, leaves: Leaves) -> list[Part]:
    """One tree for each part of each leaf. Only `columns` are needed."""
    kind = type(step)
    if kind in _LEAVES:
        return leaves(step, columns)
    if kind is _Concatenation:
        return [part for child in step.ex_iterables for part in split(child, columns, leaves)]
    step = copy(step)
    if kind in _MAPS:
        columns = None
    elif kind is _Select:
        columns = [name for name in step.column_names if name in (columns or [name])]
        step.column_names = columns
    child = step.ex_iterable
    if kind is _Format and type(child) is _Rebatch and not (step.formatting and step.formatting.format_type):
        child = child.ex_iterable  # it cuts tables into single rows, only for them to become dicts
    parts = split(child, columns, leaves)
    if kind is _Format and columns is not None and step.features:
        step._features = Features({name: step.features[name] for name in columns if name in step.features})
        parts = [(_KeepOnly(part, list(step.features)), name, stored) for part, name, stored in parts]
    return [(_with_input(step, part), name, stored) for part, name, stored in parts]


class _KeepOnly(_Select):  # type: ignore[misc,valid-type]
    """Selects those of the columns that are there. The step after it fills in the others."""

    def __iter__(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        for key, row in self.ex_iterable:
            yield key, {name: row[name] for name in self.column_names if name in row}

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        for key, table in self.ex_iterable.iter_arrow():
            yield key, table.select([name for name in self.column_names if name in table.schema.names])


def _with_input(step: Step, child: Step) -> Step:
    step = copy(step)
    step.ex_iterable = child
    return step


def shards(leaf: Step) -> list[tuple[Step, str]]:
    """A leaf for each shard of this one, with the shard's file if it shows."""
    found = []
    for kwargs in _split_gen_kwargs(leaf.kwargs, max_num_jobs=leaf.num_shards):
        shard = copy(leaf)
        shard.kwargs = kwargs
        listed = next((value for name, value in kwargs.items() if "files" in name and value), None)
        found.append((shard, listed[0] if isinstance(listed, list) and isinstance(listed[0], str) else ""))
    return found


def plain_parquet(leaf: Step) -> tuple[Parquet, list[tuple[str, Sequence[int] | None]]] | None:
    """The builder, and each file with its chosen row groups, if the leaf does nothing but read Parquet."""
    builder = getattr(getattr(leaf, "generate_tables_fn", None), "__self__", None)
    if not isinstance(builder, Parquet) or not reads_plainly(builder):
        return None
    files = list(zip(leaf.kwargs["files"], leaf.kwargs["row_groups_list"], strict=True))
    return None if any("::" in file for file, _ in files) else (builder, files)


def reads_plainly(builder: Parquet) -> bool:
    config = builder.config
    unchanged = type(builder)._generate_tables is Parquet._generate_tables and config.on_bad_files == "error"
    return unchanged and config.filters is None and config.fragment_scan_options is None


def _numbered(piece: Piece) -> Iterator[tuple[int, pa.Table]]:
    return enumerate(piece.tables())


def leaf_of(piece: Piece) -> Step:
    return steps.ArrowExamplesIterable(partial(_numbered, piece), {})


def with_leaf(tree: Step, piece: Piece) -> Step:
    """The steps of one part of a split, over other rows."""
    return leaf_of(piece) if type(tree) in _LEAVES else _with_input(tree, with_leaf(tree.ex_iterable, piece))


def _is_ours(leaf: Step) -> bool:
    return getattr(getattr(leaf, "generate_tables_fn", None), "func", None) is _numbered


def arrow_tables(tree: Step, *, splittable: bool) -> Iterator[pa.Table] | None:
    """The tree's output as tables, where that is sure to equal its rows.

    Steps such as a shuffle give other rows as tables than one by one, so the choice must be the
    one that iterating makes.
    """
    if not tree.iter_arrow or not (splittable or type(tree) is _Format):
        return None
    while type(tree) is _Rebatch and not tree.force_convert_to_arrow:
        tree = tree.ex_iterable
    return (table for _, table in tree.iter_arrow())


def python_rows(tree: Step) -> Iterator[dict[str, Any]]:
    return (row for _, row in tree)
