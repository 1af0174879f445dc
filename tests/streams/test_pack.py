"""`pack` against a simple model, and the tokenizers that it takes."""

import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streams.documents import EOS, Memory, flat, in_pieces, texts, tokenize, train
from tests.support.gpt2 import gpt2_folder
from trainhooks import ConfigError, Hooks, StateError
from trainhooks.streams import mix
from trainhooks.streams._steps import pack

LENGTHS = st.lists(st.just(0) | st.integers(0, 6) | st.integers(20, 90), min_size=1, max_size=25)


def packed(documents, length, eos=EOS):
    """What `pack` must give, a token at a time."""
    rows, row, position = [], [], 0
    for document in documents:
        for at, token in enumerate([*document, eos] if eos is not False else document):
            position = position + 1 if at and row else 0
            row.append((token, token if at else -100, position))
            if len(row) == length:
                rows.append(tuple(map(list, zip(*row, strict=True))))
                row = []
    return rows


def read(pieces, **options):
    return Hooks([Memory()]).read_dataset(pieces, **options)


@pytest.fixture(autouse=True, scope="module")
def small_groups():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pack, "GROUP_SIZES", (10, 60))
        yield


@pytest.mark.slow
@settings(max_examples=40)
@given(
    lengths=LENGTHS,
    piece=st.integers(1, 9),
    length=st.integers(1, 9),
    sizes=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    window=st.none() | st.integers(1, 9),
    counted=st.booleans(),
    from_ids=st.booleans(),
    eos=st.sampled_from([EOS, False]),
    stop=st.integers(0, 999),
)
def test_rows_match_the_model_also_after_a_resume(
    lengths, piece, length, sizes, window, counted, from_ids, eos, stop
):
    pieces = texts([*lengths, 9], piece)
    if from_ids:
        pieces = [[{"text": ids} for ids in tokenize(row["text"] for row in rows)] for rows in pieces]
        pieces = [[{"text": row["text"] or [7]} for row in rows] for rows in pieces]  # [] alone has no type
    options = {"shuffle": bool(window), "shuffle_window": window, "counted": counted}
    documents = flat(table["text"].to_pylist() for table in read(pieces, **options))
    expected = packed(documents if from_ids else tokenize(documents), length, eos)

    def build(read):
        return read(pieces, **options).pack(None if from_ids else tokenize, length=length, eos=eos)

    seen, states = train(build, batch_size=sizes[0])
    assert flat(seen) == expected
    stop %= len(seen)
    rest, _ = train(build, state=states[stop], batch_size=sizes[1])
    assert flat(rest) == flat(seen[stop + 1 :])


def test_the_tensors_are_int64_and_survive_a_pickle():
    stream = read(texts([3, 0, 4], 2)).pack(lambda texts: tokenize(texts), length=5, eos=EOS)
    (batch,) = pickle.loads(pickle.dumps(stream.to_torch(batch_size=2)))
    assert {column.dtype for column in batch.values()} == {torch.int64}
    assert {name: column.tolist() for name, column in batch.items()} == {
        "input_ids": [[1, 2, 3, 0, 0], [4, 5, 6, 7, 0]],
        "labels": [[-100, 2, 3, 0, -100], [-100, 5, 6, 7, 0]],
        "position_ids": [[0, 1, 2, 3, 0], [0, 1, 2, 3, 4]],
    }


def test_a_loss_mask_is_packed_with_the_ids_also_beside_a_source_without_one():
    chats = [[{"input_ids": [11, 12, 13, 14], "labels": [-100, -100, 13, 14]}]]
    plain = [[{"input_ids": [21, 22, 23, 24]}]]

    def build(read):
        return mix([read(chats), read(plain)]).pack(length=3, column="input_ids", eos=EOS)

    seen, states = train(build, 10, batch_size=1)
    ids, labels = (flat(row[at] for row in flat(seen)) for at in (0, 1))
    assert {11, 21} < set(ids)
    assert labels == [-100 if one in (11, 12, 21) else one for one in ids]
    assert train(build, 8, state=states[1], batch_size=1)[0] == seen[2:]


def test_labels_that_are_no_mask_are_left_out_or_refused():
    def labels(row, tokenizer=None):
        return train(lambda read: read([[row]]).pack(tokenizer, length=3, eos=EOS), batch_size=1)[0][0][0][1]

    assert labels({"text": [1, 2], "labels": 7}) == [-100, 2, EOS]
    assert labels({"text": "1 2", "labels": [7]}, tokenize) == [-100, 2, EOS]
    with pytest.raises(ValueError, match="'labels' must be as long"):
        labels({"text": [1, 2], "labels": [7]})


def test_a_mix_without_any_token_is_an_error_and_not_a_wait(monkeypatch):
    monkeypatch.setattr(pack, "MOST_EMPTY_GROUPS", 20)
    with pytest.raises(ValueError, match="give no token"):
        train(lambda read: mix([read(texts([0, 0], 2))]).pack(tokenize, length=3, eos=False), 1, batch_size=1)


TEXTS = ["Hello, world!", "", "caf\xe9 \U0001f642 " * 40, "The end."]


def gpt2(kind):
    if kind == "tokenizers":
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(gpt2_folder() / "tokenizer.json"))
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(gpt2_folder())


def words(tokenizer, **options):
    pieces = in_pieces([{"text": text} for text in TEXTS], 2)
    return lambda read: read(pieces).pack(tokenizer, length=4, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tokenizers", "transformers"])
def test_gpt2s_tokenizer_neither_truncates_nor_pads(kind):
    tokenizer = gpt2(kind)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    expected = packed([backend.encode(text).ids for text in TEXTS], 4, 50256)
    backend.enable_truncation(3)
    backend.enable_padding()
    assert flat(train(words(tokenizer), batch_size=2)[0]) == expected
    assert backend.truncation["max_length"] == 3


@pytest.mark.slow
def test_a_changed_tokenizer_is_refused_and_the_same_one_in_another_wrapper_is_not():
    from tokenizers.normalizers import Lowercase

    seen, states = train(words(gpt2("transformers")), batch_size=2)
    assert train(words(gpt2("tokenizers")), state=states[3], batch_size=2)[0] == seen[4:]
    for change in (
        lambda one: one.add_tokens(["<new>"]),
        lambda one: setattr(one, "normalizer", Lowercase()),
    ):
        change(changed := gpt2("tokenizers"))
        with pytest.raises(StateError, match="tokenizer was"):
            train(words(changed), state=states[3], batch_size=2)


@pytest.mark.slow
def test_a_tokenizer_written_in_python():
    from transformers import ByT5Tokenizer

    expected = packed([[byte + 3 for byte in text.encode()] for text in TEXTS], 4, 1)
    assert flat(train(words(ByT5Tokenizer()), batch_size=2)[0]) == expected


def test_a_function_is_known_by_its_ids_and_its_vocabulary_and_not_by_its_code():
    def by_bytes(texts, shift=0):
        return [[byte + shift for byte in text.encode()] for text in texts]

    seen, states = train(words(by_bytes, eos=EOS), batch_size=2)
    rewritten = words(lambda texts: [list(text.encode()) for text in texts], eos=EOS)
    assert train(rewritten, state=states[3], batch_size=2)[0] == seen[4:]
    with pytest.raises(StateError, match="other tokens"):
        train(words(partial(by_bytes, shift=1), eos=EOS), state=states[3], batch_size=2)

    def by_words(vocabulary):
        return words(lambda texts: [[vocabulary.get(word, 9) for word in t.split()] for t in texts], eos=EOS)

    _, states = train(by_words({"rare": 1, "rarer": 2}), batch_size=2)
    with pytest.raises(StateError, match="tokenizer was"):
        train(by_words({"rare": 2, "rarer": 1}), state=states[3], batch_size=2)


@pytest.mark.parametrize(
    ("rows", "arguments", "error", "cause"),
    [
        (["1"], {"tokenizer": "gpt2"}, ConfigError, "loaded tokenizer"),
        (["1"], {"eos": None}, ConfigError, "eos="),
        (["1"], {"length": 0}, ConfigError, "'length' must be"),
        (["1"], {"column": "body"}, ConfigError, r"no column 'body'.*\['text'\]"),
        (["1"], {"tokenizer": None}, ValueError, "Give a tokenizer"),
        ([[1]], {}, ValueError, "leave the tokenizer out"),
        (["1", None], {}, ValueError, "'text' has missing values"),
        ([[1, None]], {"tokenizer": None}, ValueError, "'text' has missing values"),
        (["1", "2"], {"tokenizer": lambda texts: [[1]]}, TypeError, "a list of ids for each text"),
        (["1"], {"tokenizer": lambda texts: {"input_ids": [[1]]}}, TypeError, "a list of ids for each text"),
        (["1"], {"length": 9}, ValueError, "empty epoch"),
    ],
)
def test_misuse(rows, arguments, error, cause):
    arguments = {"tokenizer": tokenize, "length": 1, "eos": EOS, **arguments}
    with pytest.raises(error, match=cause):
        list(read([[{"text": row} for row in rows]]).pack(**arguments).to_torch(batch_size=1))
