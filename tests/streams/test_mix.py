"""`mix` against a simple model, before and after `pack`, and its metrics."""

import json
import threading
from collections import Counter
from itertools import cycle, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streams.documents import EOS, Memory, as_rows, flat, numbers, texts, tokenize, train, train_all
from tests.streams.test_pack import LENGTHS, packed, read, small_groups  # noqa: F401
from trainhooks import ConfigError, Hooks
from trainhooks.streams import mix
from trainhooks.testing import Recorder


def two(read, weights=(0.7, 0.3), seed=0, **options):
    parts = read(numbers(0, 50, 7), name="a", **options), read(numbers(100, 111, 4), name="b", **options)
    return mix(parts, weights, seed=seed)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    parts=st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=4),
    seed=st.integers(0, 9),
    counted=st.booleans(),
    sizes=st.tuples(st.integers(1, 20), st.integers(5, 20)),
    stop=st.integers(0, 13),
)
def test_every_block_meets_the_weights_and_every_source_repeats_in_order(parts, seed, counted, sizes, stop):
    weights = [weight for _, weight in parts]

    def build(read):
        streams = [
            read(numbers(100 * at, 100 * at + size, 4), counted=counted) for at, (size, _) in enumerate(parts)
        ]
        return mix(streams, weights, seed=seed)

    seen, states = train(build, 15, batch_size=sizes[0])
    rows, block = flat(seen), sum(weights)
    for first in range(0, len(rows) - block + 1, block):
        assert Counter(row // 100 for row in rows[first : first + block]) == dict(enumerate(weights))
    for at, (size, _) in enumerate(parts):
        own = [row % 100 for row in rows if row // 100 == at]
        assert own == list(islice(cycle(range(size)), len(own)))
    rest = flat(seen[stop + 1 :])
    steps = -(-len(rest) // sizes[1])
    assert flat(train(build, steps, state=states[stop], batch_size=sizes[1])[0])[: len(rest)] == rest


@pytest.mark.slow
@settings(max_examples=25)
@given(
    lengths=st.tuples(LENGTHS, LENGTHS),
    length=st.integers(1, 9),
    pack_first=st.booleans(),
    counted=st.booleans(),
    stop=st.integers(0, 18),
)
def test_mix_and_pack_match_the_model_in_either_order(lengths, length, pack_first, counted, stop):
    sources = [texts([*own, 9], 3, first) for own, first in zip(lengths, (1, 5000), strict=True)]

    def build(read):
        streams = [read(pieces, counted=counted) for pieces in sources]
        if pack_first:
            return mix([stream.pack(tokenize, length=length, eos=EOS) for stream in streams], [2, 1])
        return mix(streams, [2, 1]).pack(tokenize, length=length, eos=EOS)

    turns = flat(
        train(lambda read: mix([read([[{"id": at}] * 400]) for at in (0, 1)], [2, 1]), 1, batch_size=600)[0]
    )
    documents = [tokenize(row["text"] for row in flat(pieces)) for pieces in sources]
    parts = [cycle(packed(own, length) if pack_first else own) for own in documents]
    mixed = [next(parts[turn]) for turn in turns]
    seen, states = train(build, 20, batch_size=3)
    assert flat(seen) == (mixed if pack_first else packed(mixed, length))[:60]
    assert train(build, 19 - stop, state=states[stop], batch_size=3)[0] == seen[stop + 1 :]


def test_the_seed_decides_the_turns_and_each_pass_is_shuffled_anew():
    rows = flat(train(lambda read: two(read, shuffle=True), 1, batch_size=2000)[0])
    assert rows == flat(train(lambda read: two(read, [7, 3], shuffle=True), 1, batch_size=2000)[0])
    assert rows != flat(train(lambda read: two(read, seed=1, shuffle=True), 1, batch_size=2000)[0])
    own = [row for row in rows if row < 100]
    assert len(own) == 1400
    assert sorted(own[:50]) == sorted(own[50:100]) == list(range(50))
    assert own[:50] != own[50:100]


def test_a_mix_of_mixes_resumes():
    def build(read):
        return mix([two(read), read(numbers(200, 205, 2)), read(numbers(300, 305, 2))], [1, 1, 0])

    seen, states = train(build, 10, batch_size=20)
    assert Counter(row // 100 for row in flat(seen)) == {0: 70, 1: 30, 2: 100}
    assert train(build, 3, state=states[6], batch_size=20)[0] == seen[7:]


def test_each_epoch_goes_on_where_the_last_one_stopped():
    hooks = Hooks([Memory()])
    batches = two(hooks.read_dataset).to_torch(as_rows, batch_size=4)
    with hooks.loop() as loop:
        seen = [batch for _ in loop.epochs(3) for batch in loop.iterations(islice(batches, 2))]
    assert seen == train(two, 6, batch_size=4)[0]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("trainhooks-read")]


def test_columns_that_are_not_packed_need_not_agree():
    streams = [read([[{"text": "1 2", "meta": meta}]]) for meta in ("text", {"a": 1})]
    batch = next(iter(mix(streams).pack(tokenize, length=3, eos=EOS).to_torch(batch_size=2)))
    assert batch["input_ids"].tolist() == [[1, 2, 0]] * 2


def test_each_sources_rows_and_passes_are_system_metrics():
    recorder = Recorder()
    seen, _ = train_all(two, 30, ranks=1, step_rows=4, virtual_ranks=4, plugins=[recorder])
    counts = [(done, sum(row >= 100 for row in flat(seen[:done]))) for done in (1, 21, 30)]
    assert recorder.series("stream/b/rows", stage="system") == counts
    passes = recorder.series("stream/b/passes", stage="system")
    assert [value for _, value in passes] == pytest.approx([rows / 11 for _, rows in counts])


@pytest.mark.parametrize(("pack_first", "rows"), [(False, 200), (True, 100)])
def test_the_metrics_of_a_packed_mix(pack_first, rows):
    def build(read):
        streams = [read(texts([3] * 44, 5), counted=False) for _ in range(2)]
        if pack_first:
            return mix([stream.pack(tokenize, length=8, eos=EOS) for stream in streams])
        return mix(streams).pack(tokenize, length=8, eos=EOS)

    train(build, 50, batch_size=4, plugins=[recorder := Recorder()])
    assert rows - 8 <= recorder.series("stream/default-1/rows", stage="system")[-1][1] <= rows
    assert 4 <= recorder.series("stream/default-1/passes", stage="system")[-1][1] < 5


def test_the_state_is_small_at_64_virtual_ranks():
    def build(read):
        streams = [read(texts([50] * 640, 5, 1_000_000), shuffle=True, name=name) for name in "ab"]
        return mix(streams).pack(tokenize, length=32, eos=EOS)

    state = json.dumps(train(build, 12, batch_size=64, virtual_ranks=64)[1][-1])
    assert len(state) < 16_000


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda a: mix([]), "list of streams"),
        (lambda a: mix(a), "list of streams"),
        (lambda a: mix([a.to_torch(batch_size=1)]), "to_torch"),
        (lambda a: mix([a, a], [1]), "weights must be 2 numbers"),
        (lambda a: mix([a, a], [1, -1]), "not negative"),
        (lambda a: mix([a, a], [0, 0]), "not all 0"),
        (lambda a: mix([a, a], [1, float("nan")]), "weights must be"),
        (lambda a: mix([a, a.pack(length=2, eos=0)]), "same length"),
        (lambda a: mix([a.pack(length=2, eos=0)]).pack(length=2, eos=0), "packed already"),
        (lambda a: mix([a]).to_torch(batch_size=1, keep_all=True), "a stream that ends"),
        (lambda a: mix([a]).to_ray(), "cannot go to Ray"),
    ],
)
def test_misuse(misuse, cause):
    with pytest.raises(ConfigError, match=cause):
        misuse(read(numbers(0, 4, 2)))


def test_an_empty_source_is_an_error_and_not_a_wait():
    with pytest.raises(ValueError, match="'none' has no rows"):
        train(lambda read: mix([read(numbers(0, 4, 2)), read([[]], name="none")]), 1, batch_size=2)
