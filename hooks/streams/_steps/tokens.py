"""Documents as ids, by whatever tokenizer the user has. Tokenizers are told apart by what they can do."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainhooks import ConfigError

from .._state import digest
from .._tables import is_list

Ids = np.typing.NDArray[np.int64]
Tokenize = Callable[[list[str]], Sequence[Sequence[int]]]

# A bare `tokenizers.Tokenizer` does not say which of its tokens ends a text.
END_TOKENS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"
# How this is split shows what a vocabulary cannot: the treatment of case, accents, digits and spaces.
PROBE = "The quick brown Fox's 1234567 caf\xe9s,\tcafe\u0301 \ufb01n  (x_y=3.14)!\n\n \u65e5\u672c \U0001f642"


class Encoder:
    """Turns a column of documents into one array of ids, with `eos` after each."""

    def __init__(self, tokenizer: Any, column: str, eos: int | None) -> None:
        self.column = column
        # The labels of a text are not those of its tokens.
        self.columns = [column, "labels"] if tokenizer is None and column != "labels" else [column]
        self._tokenize, fingerprint = _adapted(tokenizer)
        self.eos = None if eos is False else _own_eos(tokenizer) if eos is None else eos
        self.settings = {"column": column, "eos": self.eos, "tokenizer": fingerprint}

    def sizes(self, documents: pa.ChunkedArray) -> Ids:
        """About each document's bytes. It refuses what cannot be packed."""
        kind = documents.type
        if documents.null_count:
            raise ValueError(f"Column {self.column!r} has missing values. Filter those rows out to pack it.")
        if self._tokenize is None:
            if not _holds_ids(kind):
                raise ValueError(f"Column {self.column!r} holds {kind}, not lists of ids. Give a tokenizer.")
            return 4 * _lengths(documents)
        text = kind.value_type if isinstance(kind, pa.DictionaryType) else kind
        if text not in (pa.string(), pa.large_string(), pa.string_view()):
            raise ValueError(
                f"Column {self.column!r} holds {kind}, not text. If it holds ids, leave the tokenizer out."
            )
        return np.asarray(pc.binary_length(documents.cast(pa.large_string())), np.int64)

    def __call__(self, table: pa.Table) -> tuple[Ids, Ids, Ids]:
        """The ids, their labels, and where each document begins in them."""
        documents = table.column(0)
        if self._tokenize is None:
            ids = _flat(documents, self.column)
            lengths = _lengths(documents)
        else:
            lists = self._tokenize(documents.to_pylist())
            try:
                lengths = np.array([len(one) for one, _ in zip(lists, documents, strict=True)], np.int64)
                ids = np.fromiter(chain.from_iterable(lists), np.int64, lengths.sum())
            except (TypeError, ValueError) as error:
                raise TypeError(f"The tokenizer must return a list of ids for each text: {error}") from error
        labels = tokens = self._with_eos(ids, lengths)
        if table.num_columns > 1 and _holds_ids(table["labels"].type):
            # In a mix, the documents of a source without that column have none.
            labelled = np.asarray(table["labels"].is_valid())
            if not np.array_equal(_lengths(table["labels"].drop_null()), lengths[labelled]):
                raise ValueError(f"Each row of 'labels' must be as long as that of {self.column!r}.")
            labels = ids.copy()
            labels[np.repeat(labelled, lengths)] = _flat(table["labels"], "labels")
            labels = self._with_eos(labels, lengths)
        lengths = lengths + (self.eos is not None)
        return tokens, labels, np.cumsum(lengths) - lengths

    def _with_eos(self, ids: Ids, lengths: Ids) -> Ids:
        """Seen as bytes, each document is one copy. `np.insert` takes five times as long."""
        if self.eos is None:
            return ids
        kind = pa.large_binary()
        bounds = np.cumsum(np.append(0, lengths)) * ids.itemsize
        documents = pa.Array.from_buffers(kind, len(lengths), [None, pa.py_buffer(bounds), pa.py_buffer(ids)])
        end = pa.scalar(np.int64(self.eos).tobytes(), kind)
        joined = pc.binary_join_element_wise(documents, end, pa.scalar(b"", kind))
        return np.frombuffer(joined.buffers()[2], np.int64, len(ids) + len(lengths))


def _holds_ids(kind: pa.DataType) -> bool:
    return is_list(kind) and bool(pa.types.is_integer(kind.value_type))


def _flat(lists: pa.ChunkedArray, name: str) -> Ids:
    flat = pc.list_flatten(lists)
    if flat.null_count:
        raise ValueError(f"Column {name!r} has missing values among its ids.")
    return np.asarray(flat, np.int64)


def _lengths(documents: pa.ChunkedArray) -> Ids:
    return np.asarray(pc.list_value_length(documents), np.int64)


def _adapted(tokenizer: Any) -> tuple[Tokenize | None, str | None]:
    """A function that adds no token and drops none, and a hash of what decides its ids."""
    if tokenizer is None:
        return None, None
    tokenize: Tokenize
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if hasattr(backend, "encode_batch_fast") and hasattr(backend, "to_str"):
        # A copy: the user's may be set to truncate or pad, and their thread may change it at any time.
        text = backend.to_str()
        own = backend.from_str(text)
        own.no_truncation()
        own.no_padding()
        own.encode_special_tokens = backend.encode_special_tokens
        tokenize, merges = partial(_encode_fast, own), json.loads(text)["model"].get("merges")
    elif hasattr(tokenizer, "convert_tokens_to_ids"):
        tokenize, merges = partial(_encode_slow, tokenizer), None
    elif callable(tokenizer):
        # Not its code, which each Python version compiles differently. Bookmarks check what it returns.
        return tokenizer, digest(*sorted(map(digest, _vocabularies(tokenizer))))
    else:
        raise ConfigError(
            "tokenizer must be a loaded tokenizer, or a function from a list of texts to lists of ids, "
            f"not a {type(tokenizer).__name__}."
        )
    probed = None
    with suppress(Exception):  # a small vocabulary may have no token for what it does not know
        probed = tokenize([PROBE])
    return tokenize, digest(sorted(tokenizer.get_vocab().items()), merges, probed)


def _encode_fast(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return [one.ids for one in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def _encode_slow(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return list(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])


def _vocabularies(function: Any) -> Iterator[list[tuple[str, int]]]:
    """Those that a function refers to directly: tokenizers, and dicts that number their keys."""
    held = []
    if isinstance(function, partial):
        held, function = [*function.args, *function.keywords.values()], function.func
    if inspect.isfunction(function):
        found = inspect.getclosurevars(function)
        held += [*found.nonlocals.values(), *found.globals.values(), *(function.__defaults__ or ())]
    else:
        owner = getattr(function, "__self__", function)
        held += [owner, *getattr(owner, "__dict__", {}).values()]
    for value in held:
        if not isinstance(value, type) and hasattr(value, "get_vocab"):
            yield sorted(value.get_vocab().items())
        elif type(value) is dict and _numbers_words(value):
            yield sorted(value.items())


def _numbers_words(value: Mapping[Any, Any]) -> bool:
    if len(value) < 2 or any(type(word) is not str or type(id) is not int for word, id in value.items()):
        return False
    return bool(len(set(value.values())) == len(value) == max(value.values()) - min(value.values()) + 1)


def _own_eos(tokenizer: Any) -> Any:
    eos = getattr(tokenizer, "eos_token_id", None)
    if eos is None and hasattr(tokenizer, "token_to_id"):
        found = {tokenizer.token_to_id(token) for token in END_TOKENS} - {None}
        eos = found.pop() if len(found) == 1 else None
    if eos is None:
        raise ConfigError(
            "pack() cannot tell which id ends a document. Pass it as eos=, or pass eos=False if the "
            "documents have theirs already."
        )
    return eos
