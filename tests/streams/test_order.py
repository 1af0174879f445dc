"""Shuffling, ranks and positions, without a framework."""

import json
import logging
import pickle
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streams.data import ids_of, numbered, read, streamed, write_shards
from trainhooks import ConfigError, Hooks, StateError
from trainhooks.plugins.huggingface import HuggingFace


def train(source, *, epochs=1, state=None, batches=None, rank=0, ranks=1, **options):
    """Returns each batch's ids, and the state after the last, through JSON as it must be plain data."""
    hooks, seen = Hooks(["huggingface"]), []
    stream = hooks.read_dataset(source, **options)
    if state:
        hooks.load_state_dict(state)
    with hooks.loop(rank=rank, world_size=ranks) as loop:
        for _ in loop.epochs(epochs):
            for batch in loop.iterations(stream):
                seen.append(batch["id"].to_pylist())
                if len(seen) == batches:
                    return seen, json.loads(json.dumps(hooks.state_dict()))
    return seen, hooks.state_dict()


def flat(batches):
    return [number for batch in batches for number in batch]


def test_the_order_depends_on_seed_and_epoch_alone(tmp_path):
    data = write_shards(tmp_path, [30, 5, 25], 8)
    options = {"shuffle": True, "shuffle_window": 16, "epochs": 2}
    order = flat(train(data, batch_size=7, **options)[0])
    assert sorted(order[:60]) == sorted(order[60:]) == list(range(60))
    assert order[:60] != order[60:]
    assert order == flat(train(data, batch_size=60, **options)[0])
    assert order != flat(train(data, batch_size=7, seed=1, **options)[0])


@pytest.mark.parametrize(("files", "row_group_size"), [(10, None), (10, 100), (1, 100)])
def test_class_sorted_data_comes_out_mixed(tmp_path, files, row_group_size):
    labels = pa.table({"label": np.repeat(np.arange(10), 2000)})
    for number in range(files):
        part = labels.slice(number * 20_000 // files, 20_000 // files)
        pq.write_table(part, tmp_path / f"{number}.parquet", row_group_size)
    stream = read(tmp_path, batch_size=200, shuffle=True, shuffle_window=2000)
    shares = np.array([np.bincount(batch["label"].to_numpy(), minlength=10) / 200 for batch in stream])
    # The distance from an even mix is 0.9 for sorted data, and about 0.085 for a full shuffle.
    assert np.abs(shares - 0.1).sum(axis=1).mean() / 2 < 0.15


@pytest.mark.slow
@settings(max_examples=120)
@given(
    sizes=st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(lambda sizes: sum(sizes) >= 8),
    row_group_size=st.integers(1, 30),
    batch_size=st.integers(1, 5),
    window=st.none() | st.integers(1, 40),
    filtered=st.booleans(),
    legs=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=4),
)
def test_ranks_and_resumes_lose_and_repeat_no_row(
    tmp_path_factory, sizes, row_group_size, batch_size, window, filtered, legs
):
    """Each leg has its own number of ranks and stops after some batches; the last runs to the end."""
    source = write_shards(tmp_path_factory.mktemp("shards"), sizes, row_group_size)
    expected = set(range(sum(sizes)))
    if filtered:
        leaf = datasets.Dataset(numbered(0, sum(sizes))).to_iterable_dataset(len(sizes))
        source, expected = leaf.filter(lambda row: row["id"] % 4), {one for one in expected if one % 4}
    options = {"batch_size": batch_size, "shuffle": bool(window), "shuffle_window": window}
    seen, state = Counter(), None
    for leg, (ranks, batches) in enumerate(legs, 1):
        limit = batches if leg < len(legs) else None
        runs = [
            train(source, state=state, batches=limit, rank=at, ranks=ranks, **options) for at in range(ranks)
        ]
        assert len({len(taken) for taken, _ in runs}) == 1
        assert all(saved["plugins"] == runs[0][1]["plugins"] for _, saved in runs)
        seen.update(number for taken, _ in runs for number in flat(taken))
        state = runs[0][1]
    assert set(seen.values()) == {1}
    assert seen.keys() <= expected
    assert len(expected) - len(seen) < max(ranks for ranks, _ in legs)


@pytest.mark.parametrize("counted", [True, False])
def test_the_remainder_is_shared_out_or_reported(tmp_path, caplog, counted):
    def sizes(rows, batch_size=4, **options):
        source = write_shards(tmp_path / str(rows), [rows])
        source = source if counted else streamed(source).filter(bool)
        runs = [train(source, batch_size=batch_size, rank=rank, ranks=3, **options)[0] for rank in range(3)]
        return [[len(batch) for batch in run] for run in runs]

    with caplog.at_level(logging.INFO, "trainhooks"):
        assert sizes(17) == [[4, 2], [4, 2], [4, 1]]
        assert "left out" not in caplog.text
        assert sizes(14) == ([[3, 2], [2, 3], [2, 2]] if counted else [[3, 3], [2, 2], [2, 2]])
        assert "left out" not in caplog.text
        assert sizes(14, batch_size=1) == [[1] * 4] * 3
        assert "rows=2" in caplog.text
        assert sizes(17, drop_last=True) == [[4]] * 3
        assert "rows=5" in caplog.text


def test_a_dataset_already_split_by_rank_is_refused(tmp_path):
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(ConfigError, match="split_dataset_by_node"):
        train(split_dataset_by_node(streamed(write_shards(tmp_path, [4, 4])), 0, 2), ranks=2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle_window": 5}, "shuffle_window was"),
        ({"shuffle": False}, "shuffle"),
    ],
)
def test_other_settings_are_refused(tmp_path, change, reason):
    data, options = write_shards(tmp_path, [20]), {"batch_size": 4, "shuffle": True}
    _, state = train(data, batches=2, **options)
    with pytest.raises(StateError, match=reason):
        train(data, state=state, **{**options, **change})
    assert len(train(data, state=state, epochs=2, name="fresh", **{**options, **change})[0]) > 4


def test_other_data_is_refused_but_moved_data_is_not(tmp_path):
    data = write_shards(tmp_path / "here", [10, 10])
    moved, other = write_shards(tmp_path / "there", [10, 10]), write_shards(tmp_path / "other", [11, 9])
    in_memory = datasets.Dataset(numbered(0, 20))

    def above(least, pattern=data):
        return streamed(pattern).filter(lambda row: row["id"] > least)

    for first, same, different in [
        (data, moved, other),
        (above(1), above(1, moved), above(2)),
        (in_memory.shuffle(seed=0), in_memory.shuffle(seed=0), in_memory.shuffle(seed=1)),
    ]:
        _, state = train(first, batches=2, batch_size=4)
        assert train(same, state=state, batch_size=4)[0] == train(first, batch_size=4)[0][2:]
        with pytest.raises(StateError, match="data is not the same"):
            train(different, state=state, batch_size=4)


def test_state_is_refused_when_only_the_validation_stream_matches_it(tmp_path):
    data = write_shards(tmp_path, [20])
    hooks = Hooks(["huggingface"])
    hooks.load_state_dict(train(data, batches=1, batch_size=4)[1])
    hooks.read_dataset(data, batch_size=4)
    with pytest.raises(StateError, match="shuffle was False"), hooks.loop() as loop:
        list(loop.iterations(hooks.read_dataset(data, batch_size=4, shuffle=True)))


@pytest.mark.parametrize("state", [{"version": 3, "streams": {}}, {"version": 1, "streams": {"a": {}}}, {}])
def test_unreadable_state_is_refused(state):
    with pytest.raises(StateError):
        HuggingFace().load_state_dict(state)


@pytest.mark.parametrize("kind", ["counted", "uncounted"])
def test_a_version_1_state_still_resumes(kind):
    saved = json.loads((Path(__file__).parent / "state_v1.json").read_text())[kind]
    source = datasets.Dataset(numbered(0, 600))
    source = source if kind == "counted" else source.to_iterable_dataset(20)
    seen, _ = train(
        source, state=saved["state"], epochs=2, batches=2, batch_size=8, shuffle=True, shuffle_window=50
    )
    assert seen == saved["next"]


def test_a_run_that_is_not_resumed_starts_over(tmp_path):
    hooks = Hooks(["huggingface"])
    stream = hooks.read_dataset(write_shards(tmp_path, [20]), batch_size=4, shuffle=True)
    runs = []
    for _ in range(2):
        with hooks.loop() as loop:
            runs.append(ids_of(islice(loop.iterations(stream), 3)))
    assert runs[0] == runs[1]
    assert sorted(ids_of(stream)) == list(range(20))


def test_an_epoch_left_early_is_followed_by_a_whole_one(tmp_path):
    data = write_shards(tmp_path, [20])

    def run(state=None):
        hooks, seen, states = Hooks(["huggingface"]), [], []
        stream = hooks.read_dataset(data, batch_size=4, shuffle=True)
        if state:
            hooks.load_state_dict(state)
        with hooks.loop() as loop:
            for epoch in loop.epochs(2):
                seen.append(ids_of(loop.iterations(islice(stream, 2 if epoch == 1 else None))))
                states.append(hooks.state_dict())
        return seen, states

    (_, second), states = run()
    assert sorted(second) == list(range(20))
    assert run(states[0])[0] == [second]


def test_an_iterator_kept_across_epochs_resumes_where_it_was(tmp_path):
    data = write_shards(tmp_path, [20])

    def run(state=None):
        hooks, seen, states = Hooks(["huggingface"]), [], []
        stream = hooks.read_dataset(data, batch_size=4, shuffle=True)
        endless = (batch for _ in range(99) for batch in stream)
        if state:
            hooks.load_state_dict(state)
        with hooks.loop() as loop:
            for _ in loop.epochs(6):
                seen.append(ids_of(loop.iterations(islice(endless, 3))))
                states.append(hooks.state_dict())
        return seen, states

    seen, states = run()
    assert all(run(state)[0] == seen[done:] for done, state in enumerate(states, 1))


def prefetching(batches, depth):
    batches = iter(batches)
    held = list(islice(batches, depth))
    while held:
        held += islice(batches, 1)
        yield held.pop(0)


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("validate_on", ["another stream", "the same stream"])
def test_prefetching_and_validation_do_not_move_the_position(tmp_path, depth, validate_on):
    data, hooks, states = write_shards(tmp_path, [24]), Hooks(["huggingface"]), []
    stream = hooks.read_dataset(data, batch_size=4, shuffle=True)
    validation = stream if validate_on == "the same stream" else hooks.read_dataset(data, batch_size=24)
    with hooks.loop() as loop:
        for _ in loop.epochs(2):
            next(iter(validation))
            for _ in loop.iterations(prefetching(stream, depth)):
                assert len(ids_of(validation)) == 24
                states.append(hooks.state_dict()["plugins"]["huggingface"]["streams"]["default"])
    assert [(state["pass"], state["batches"]) for state in states] == [
        (a, b) for a in (0, 1) for b in range(1, 7)
    ]


def test_a_stream_that_only_validates_has_no_position(tmp_path):
    hooks = Hooks(["huggingface"])
    validation = hooks.read_dataset(write_shards(tmp_path, [8]), batch_size=4)
    with hooks.loop() as loop:
        for _ in loop.iterations(range(3)):
            assert len(list(validation)) == 2
    assert hooks.state_dict()["plugins"]["huggingface"]["streams"] == {}


def test_two_named_streams_can_feed_one_run(tmp_path):
    data = write_shards(tmp_path, [20])

    def run(state=None):
        hooks = Hooks(["huggingface"])
        streams = [
            hooks.read_dataset(data, batch_size=4, shuffle=True, seed=at, name=f"s{at}") for at in (0, 1)
        ]
        if state:
            hooks.load_state_dict(state)
        with hooks.loop() as loop:
            return [
                (ids_of(pair), hooks.state_dict()) for pair in loop.iterations(zip(*streams, strict=True))
            ]

    whole = run()
    assert [ids for ids, _ in run(whole[1][1])] == [ids for ids, _ in whole[2:]]


def test_hooks_and_stream_stay_linked_through_a_pickle(tmp_path):
    hooks = Hooks(["huggingface"])
    batches = hooks.read_dataset(write_shards(tmp_path, [8]), batch_size=4).to_torch(
        lambda batch: batch["id"]
    )
    for _ in range(2):
        hooks, batches = pickle.loads(pickle.dumps((hooks, batches)))
        with hooks.loop() as loop:
            assert [batch.tolist() for batch in loop.iterations(batches)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert hooks.state_dict()["plugins"]["huggingface"]["streams"]["default"]["batches"] == 2
