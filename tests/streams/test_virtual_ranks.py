"""The arguments of `to_torch` that decide which rank gets which rows."""

from collections import Counter

import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.streams.documents import EOS, Memory, as_rows, flat, numbers, texts, tokenize, train, train_all
from tests.streams.test_pack import read, small_groups  # noqa: F401
from trainhooks import ConfigError, Hooks, StateError
from trainhooks.streams import Piece, Source, SourcePlugin, StreamOptions, mix
from trainhooks.streams._pieces import read_piece
from trainhooks.streams._ranks.shares import share_out


def pack(stream):
    return stream.pack(tokenize, length=5, eos=EOS)


KINDS = {
    "plain": lambda a, b: a,
    "packed": lambda a, b: pack(a),
    "mixed": lambda a, b: mix([a, b], [3, 1]),
    "mixed, then packed": lambda a, b: pack(mix([a, b], [3, 1])),
    "packed, then mixed": lambda a, b: mix([pack(a), pack(b)], [3, 1]),
}


def builder(kind, piece=10, rows=70, **options):
    sources = texts([1 + at * 7 % 11 for at in range(rows)], piece), texts([9] * 13, piece, 9000)
    return lambda read: KINDS[kind](*(read(pieces, **options) for pieces in sources))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=6)
@given(
    piece=st.sampled_from([1, 4, 11, 99]),
    shuffle=st.booleans(),
    counted=st.booleans(),
    virtual=st.sampled_from([4, 8, 12]),
    step_rows=st.sampled_from([4, 8]),
    legs=st.lists(st.tuples(st.sampled_from([1, 2, 4]), st.integers(1, 3)), min_size=2, max_size=3),
)
def test_every_step_holds_the_same_rows_on_any_ranks(kind, piece, shuffle, counted, virtual, step_rows, legs):
    build = builder(kind, piece, shuffle=shuffle, counted=counted)
    options = {"virtual_ranks": virtual, "step_rows": step_rows}
    whole, _ = train_all(build, 20, ranks=1, **options)
    seen, state = [], None
    for ranks, steps in [*legs[:-1], (legs[-1][0], None)]:
        taken, states = train_all(build, steps or 20 - len(seen), ranks=ranks, state=state, **options)
        seen, state = seen + taken, states[-1]
    assert seen == whole


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_is_the_real_number(kind):
    build = builder(kind, shuffle=True)
    for rank in range(2):
        options = {"rank": rank, "ranks": 2, "batch_size": 3}
        assert train(build, 9, **options)[0] == train(build, 9, virtual_ranks=2, **options)[0]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "plain"])
def test_a_mixed_or_packed_stream_keeps_its_saved_number(kind):
    build = builder(kind)
    whole, states = train_all(build, 6, ranks=4, step_rows=12)
    assert train_all(build, 4, ranks=2, step_rows=12, state=states[1])[0] == whole[2:]
    assert train_all(build, 4, ranks=1, step_rows=12, state=states[1], virtual_ranks=6)[0] == whole[2:]
    with pytest.raises(StateError, match="4 virtual ranks, which 3 ranks cannot divide"):
        train_all(build, 1, ranks=3, step_rows=12, state=states[1])


@pytest.mark.slow
@settings(max_examples=15)
@given(
    counted=st.booleans(),
    legs=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 3)), min_size=2, max_size=3),
)
def test_a_plain_stream_resumes_with_any_batch_size_and_any_virtual_ranks(counted, legs):
    def build(read):
        return read(numbers(0, 90, 8), shuffle=True, counted=counted)

    seen, state = [], None
    for leg, (ranks, batch_size, each) in enumerate(legs, 1):
        options = {"ranks": ranks, "step_rows": ranks * batch_size, "virtual_ranks": ranks * each}
        taken, states = train_all(build, 3 if leg < len(legs) else None, state=state, **options)
        seen, state = seen + flat(taken), states[-1]
    assert len(set(seen)) == len(seen) > 90 - options["virtual_ranks"]


def test_another_batch_size_goes_on_at_the_saved_row():
    def build(read):
        return read(numbers(0, 20, 8), batch_size=4)

    state = train(build, 2)[1][-1]
    assert train(build, state=state, batch_size=5)[0] == [list(range(8, 13)), list(range(13, 18)), [18, 19]]


def test_a_validation_on_the_same_data_in_larger_batches_starts_at_its_first_row():
    hooks = Hooks([Memory()])
    hooks.load_state_dict(train(lambda read: read(numbers(0, 20, 8)), 2, batch_size=4)[1][-1])
    stream = hooks.read_dataset(numbers(0, 20, 8))
    batches, validation = stream.to_torch(as_rows, batch_size=4), stream.to_torch(as_rows, batch_size=10)
    with hooks.loop() as loop:
        seen = [(batch, flat(validation)) for batch in loop.iterations(batches)]
    assert seen == [(list(range(first, first + 4)), list(range(20))) for first in (8, 12, 16)]


@given(
    sizes=st.lists(st.integers(0, 60), min_size=1, max_size=20),
    count=st.integers(1, 9),
    counted=st.booleans(),
)
def test_shares_hold_every_row_once_and_are_about_equal(sizes, count, counted):
    rows = iter(range(sum(sizes)))
    stream = read([[{"id": next(rows)} for _ in range(size)] for size in sizes], counted=counted)
    shares = [
        [row for piece in share for table in read_piece(piece) for row in table["id"].to_pylist()]
        for share in share_out(stream._step.source.pieces, count)
    ]
    assert sorted(flat(shares)) == list(range(sum(sizes)))
    assert all(abs(len(share) - sum(sizes) / count) <= sum(sizes) / count / 2 + 4 for share in shares)


@pytest.mark.parametrize("counted", [True, False])
def test_a_rank_of_an_endless_stream_reads_only_its_own_pieces(counted):
    plugin = Memory()
    stream = mix([Hooks([plugin]).read_dataset(numbers(0, 8000, 500), counted=counted)])
    batch = next(iter(stream.to_torch(as_rows, batch_size=10, rank=3, world_size=8)))
    assert batch == list(range(3000, 3010))
    assert {row["id"] for row in plugin.read} <= set(range(3000, 4000))


def test_uneven_shares_even_out_over_the_passes():
    seen, _ = train_all(lambda read: mix([read(numbers(0, 9, 1))]), 18, ranks=2, step_rows=10)
    assert Counter(flat(seen)) == dict.fromkeys(range(9), 20)


def test_a_resume_tokenises_only_from_the_bookmark_on():
    def build(read):
        stream = mix([read(texts([4] * 4000, 50), counted=False)])
        return stream.pack(lambda texts: tokenised.append(len(texts)) or tokenize(texts), length=5, eos=EOS)

    tokenised = []
    state = train(build, 30, batch_size=100, virtual_ranks=2)[1][-1]
    tokenised.clear()
    train(build, 1, state=state, batch_size=2)
    assert 0 < sum(tokenised) < 100


def test_peers_get_the_same_batches_by_rank_and_world_size():
    def seen(rank):
        hooks = Hooks([Memory()])
        stream = hooks.read_dataset(numbers(0, 12, 5))
        with hooks.loop(rank=rank, world_size=4) as loop:
            batches = stream.to_torch(as_rows, batch_size=3, rank=rank // 2, world_size=2)
            return len(batches), flat(loop.iterations(batches))

    assert list(map(seen, range(4))) == [(2, list(range(6)))] * 2 + [(2, list(range(6, 12)))] * 2


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize(("rows", "ranks"), [(397, 2), (25, 3), (2, 3)])
def test_keep_all_gives_every_row_once(counted, rows, ranks):
    stream = read(numbers(0, rows, 50), counted=counted, drop_last=True)
    parts = [
        stream.to_torch(as_rows, batch_size=2, rank=at, world_size=ranks, keep_all=True)
        for at in range(ranks)
    ]
    assert sorted(flat(flat(parts))) == list(range(rows))
    assert not counted or all(len(part) == len(list(part)) for part in parts)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rank": 0}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "less than world_size"),
        ({"rank": 0, "world_size": 2, "virtual_ranks": 3}, "multiple of the number of ranks"),
        ({"virtual_ranks": 0}, "'virtual_ranks' must be"),
        ({"virtual_ranks": 100_000}, "from 1 to 4096"),
        ({"batch_size": 0}, "'batch_size' must be"),
    ],
)
def test_misuse(options, cause):
    with pytest.raises(ConfigError, match=cause):
        list(read(numbers(0, 9, 3), batch_size=2).to_torch(**options))


def test_batches_are_pinned_once_the_process_uses_cuda(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor.tolist()) or tensor)
    batches = read(numbers(0, 2, 2)).to_torch(lambda batch: (batch, [batch["id"] + 1, "text"]), batch_size=2)
    list(batches)
    assert pinned == []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    ((_, (_, text)),) = batches
    assert (pinned, text) == ([[0, 1], [1, 2]], "text")


class Large(Piece):
    """Rows of a megabyte, which share their memory."""

    row = pa.array([b"x" * (1 << 20)])

    def __init__(self, first, told):
        self.first = first
        self.rows, self.nbytes = (20, 20 << 20) if told else (None, None)

    def tables(self):
        return (pa.table({"id": [at], "data": self.row}) for at in range(self.first, self.first + 20))


def large_rows(told, state=None, **options):
    """The ids of each step, and the stream's state after the third."""
    hooks, seen, states = Hooks([plugin := SourcePlugin()]), [], []
    source = Source([Large(first, told) for first in (0, 20, 40)], "large")
    stream = plugin.stream(source, StreamOptions(4, shuffle=True, **options))
    if state:
        hooks.load_state_dict(state)
    with hooks.loop() as loop:
        for batch in loop.iterations(stream):
            seen.append(batch["id"].to_pylist())
            states.append(hooks.state_dict())
    (saved,) = dict(states[2]["plugins"]).values()
    return seen, states[2], saved["streams"]["default"]


@pytest.mark.parametrize("told", [True, False])
def test_the_default_window_is_bounded_in_bytes(told):
    assert large_rows(told)[2]["orders"] == [[32, 16]]


@pytest.mark.parametrize(("told", "window"), [(True, 1024), (False, 10_000)])
def test_a_position_under_the_first_releases_window_keeps_it(told, window):
    whole, state, position = large_rows(told, shuffle_window=window)
    dict(state["plugins"])["SourcePlugin"]["version"] = 1
    position["shared_at"] = 0
    for key in ("orders", "step_rows"):  # which that release did not write
        position.pop(key, None)
    assert large_rows(told, state)[0] == whole[3:]


@given(rows=st.integers(4, 40), ranks=st.integers(2, 4), batch_size=st.integers(1, 4), counted=st.booleans())
def test_every_row_is_given_wherever_ranks_can_have_equal_numbers_of_batches(
    rows, ranks, batch_size, counted
):
    stream = read(numbers(0, rows, 7), counted=counted, batch_size=batch_size)
    parts = [stream.to_torch(as_rows, rank=at, world_size=ranks) for at in range(ranks)]
    batches = list(map(list, parts))
    assert len(set(map(len, batches))) == 1
    assert all(0 < len(batch) <= batch_size for batch in flat(batches))
    assert not counted or len(parts[0]) == len(batches[0])
    assert len(set(flat(flat(batches)))) == (rows if batch_size > 1 else rows - rows % ranks)
