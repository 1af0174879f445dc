"""A mix that is resumed with other weights or other sources."""

import json
from collections import Counter
from itertools import cycle, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streams import released_mixes
from tests.streams.documents import flat, numbers, texts, tokenize, train, train_all
from trainhooks import StateError
from trainhooks.streams import mix
from trainhooks.testing import Recorder

NAMES = "abc"
WEIGHTS = st.dictionaries(st.sampled_from(NAMES), st.integers(0, 3)).filter(lambda one: any(one.values()))


def pack(stream):
    return stream.pack(tokenize, length=4, eos=False)


def mixed(weights, source, then=lambda stream: stream):
    return lambda read: then(mix([source(read, name) for name in weights], weights.values()))


def ids(read, name, rows=11, **options):
    first = 1000 * NAMES.index(name)
    return read(numbers(first, first + rows, 3), name=name, **options)


def documents(read, name):
    """Their tokens count up from 1000, 2000 or 3000."""
    return read(texts([1, 7, 3, 9] * 24, 8, 1000 * (NAMES.index(name) + 1)), name=name)


def by_source(values):
    return {key: [one for one in values if one // 1000 == key] for key in {one // 1000 for one in values}}


@pytest.mark.slow
@settings(max_examples=15)
@given(legs=st.lists(st.tuples(WEIGHTS, st.integers(1, 4)), min_size=2, max_size=5), shuffle=st.booleans())
def test_each_source_goes_on_at_its_own_row_and_the_new_weights_hold_at_once(legs, shuffle):
    def source(read, name):
        return ids(read, name, shuffle=shuffle, shuffle_window=4 if shuffle else None, counted=name != "b")

    seen, state = [], None
    for weights, steps in legs:
        batches, states = train(mixed(weights, source), steps, state=state, batch_size=sum(weights.values()))
        counts = Counter(NAMES[row // 1000] for row in flat(batches))
        assert all(
            abs(counts[name] - steps * weights.get(name, 0)) <= bool(weights.get(name)) for name in NAMES
        )
        seen, state = seen + flat(batches), states[-1]
    for key, own in by_source(seen).items():
        alone = train(mixed({NAMES[key]: 1}, source), 1, batch_size=len(own))[0][0]
        assert own == alone
        assert shuffle or own == list(islice(cycle(range(1000 * key, 1000 * key + 11)), len(own)))


@pytest.mark.slow
@pytest.mark.parametrize("pack_first", [False, True])
@settings(max_examples=8)
@given(
    legs=st.lists(st.tuples(WEIGHTS, st.sampled_from([1, 2, 4]), st.integers(1, 3)), min_size=2, max_size=4)
)
def test_no_token_is_lost_or_repeated_on_any_ranks(pack_first, legs):
    def run(alone):
        seen, state = [], None
        for weights, ranks, steps in legs:
            if pack_first:
                build = mixed(weights, lambda read, name: pack(documents(read, name)))
            else:
                build = mixed(dict.fromkeys(NAMES, 0) | weights, documents, pack)
            rows, states = train_all(
                build, steps, ranks=1 if alone else ranks, step_rows=8, virtual_ranks=4, state=state
            )
            seen, state = seen + rows, states[-1]
        return seen

    seen = run(alone=False)
    assert seen == run(alone=True)
    tokens = sorted(flat(row[0] for row in flat(seen)))
    assert len(tokens) == len(set(tokens))
    # Each virtual rank reads its own 120 tokens of a source from their start.
    assert all(one % 1000 % 120 == 0 or one - 1 in tokens for one in tokens)


def test_a_source_that_leaves_a_packed_mix_comes_back_at_its_next_document():
    seen, state = [], None
    for weights, steps in [({"a": 1}, 1), ({"b": 1}, 1), ({"b": 0, "a": 1}, 2)]:
        batches, states = train(mixed(weights, documents, pack), steps, state=state, batch_size=1)
        seen, state = seen + flat(row[0] for row in flat(batches)), states[-1]
    assert seen == [*range(1000, 1004), *range(2000, 2008), *range(1008, 1012)]


def test_a_source_is_still_needed_where_a_ranks_bookmark_is_old():
    _, states = train_all(mixed({"a": 1, "b": 1}, documents, pack), 3, ranks=2, step_rows=4)
    with pytest.raises(StateError, match="Keep 'a' in the mix for this resume, with a weight of 0"):
        train_all(mixed({"b": 1}, documents, pack), 3, ranks=2, step_rows=4, state=states[-1])


def test_the_change_is_logged_as_params_once():
    state = train(mixed({"a": 1, "b": 1}, ids), 3, batch_size=2)[1][-1]
    for expected in ({"a": 0.0, "b": 0.25, "c": 0.75}, {}):
        recorder = Recorder()
        state = train(mixed({"c": 3, "b": 1}, ids), 2, state=state, batch_size=2, plugins=[recorder])[1][-1]
        logged = [event.details["params"] for event in recorder.events if event.name == "params"]
        assert dict(flat(one.items() for one in logged)) == {
            f"stream/default/after_iteration_3/{name}": one for name, one in expected.items()
        }


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"rows": 12}, "in 'a', the data is not the same"), ({"shuffle": True}, "in 'a', shuffle was False")],
)
def test_other_data_under_an_old_name_is_refused_also_when_it_comes_back(change, reason):
    state = train(mixed({"a": 1, "b": 1}, ids), 3, batch_size=2)[1][-1]
    for saved in (state, train(mixed({"b": 1}, ids), 1, state=state, batch_size=2)[1][-1]):
        with pytest.raises(StateError, match=reason):
            train(lambda read: mix([ids(read, "b"), ids(read, "a", **change)]), 1, state=saved, batch_size=2)


def test_sources_without_a_name_may_change_their_weights_but_not_leave():
    def unnamed(*weights):
        return lambda read: mix(
            [read(numbers(at * 10, at * 10 + 9, 3)) for at in range(len(weights))], weights
        )

    state = train(unnamed(1, 1), 2, batch_size=2)[1][-1]
    assert train(unnamed(0, 1), 1, state=state, batch_size=2)[0] == [[12, 13]]
    with pytest.raises(StateError, match="without a name has left"):
        train(unnamed(1), 1, state=state, batch_size=2)


def test_a_mix_from_an_earlier_release_takes_other_weights():
    saved = json.loads(released_mixes.FILE.read_text())["packed, then mixed"]

    def build(read):
        return mix(map(released_mixes.pack, released_mixes.sources(read)), [1, 3], seed=4)

    rows = flat(train_all(build, 8, ranks=2, step_rows=8, state=saved["state"])[0])
    web = [list(row) for row in rows if max(row[0]) < 9000]
    assert len(web) == 16
    assert all(row in flat(saved["rest"][:4]) for row in web)
