"""Whatever lies between a stream and the loop, a resume is exact or is refused."""

import json
import queue
import threading
from dataclasses import replace
from itertools import cycle, islice

import pytest
import torch

from tests.streams.data import write_shards
from tests.streams.jobs import RUNNERS, Job, Model
from tests.streams.test_order import prefetching
from tests.support.versions import steps_leftover_gradients
from trainhooks import Hooks, StateError


def joined(batches):
    return {name: torch.cat([batch[name] for batch in batches]) for name in ("id", "x")}


def grouped(batches, *sizes):
    batches = iter(batches)
    for size in cycle(sizes):
        if not (group := list(islice(batches, size))):
            return
        yield joined(group)


def in_bursts(batches, *sizes):
    batches = iter(batches)
    for size in cycle(sizes):
        if not (held := list(islice(batches, size))):
            return
        yield from held


def filling_slowly(batches, depth):
    batches, held = iter(batches), []
    while held := held + list(islice(batches, 2 if len(held) < depth else 1)):
        yield held.pop(0)


def on_a_thread(batches):
    waiting = queue.Queue(4)
    thread = threading.Thread(target=lambda: [waiting.put(one) for one in _then_none(batches)], daemon=True)
    thread.start()
    yield from iter(waiting.get, None)
    thread.join()


def _then_none(batches):
    yield from batches
    yield None


def one_to_two(a, b):
    b = iter(b)
    return map(joined, zip(a, b, b, strict=False))


WRAPPERS = {
    "four a step": lambda a, b: grouped(a, 4),
    "three ahead": lambda a, b: prefetching(a, 3),
    "two a step and three ahead": lambda a, b: grouped(prefetching(a, 3), 2),
    "one to two": one_to_two,
    "one to two, read ahead": lambda a, b: prefetching(one_to_two(a, b), 2),
    "bursts": lambda a, b: in_bursts(a, 4),
    "uneven bursts": lambda a, b: in_bursts(a, 2, 5, 3),
    "a thread": lambda a, b: on_a_thread(a),
}


@pytest.fixture
def streams(tmp_path):
    def make(hooks):
        return [
            hooks.read_dataset(data, batch_size=2, shuffle=True, name=name).to_torch()
            for name, data in files.items()
        ]

    files = {name: write_shards(tmp_path / name, [rows]) for name, rows in (("a", 36), ("b", 72))}
    return make


@pytest.fixture
def train(streams):
    def run(wrap, state=None, epochs=2, **declared):
        """The ids of each step, and the state after it."""
        hooks, seen, states = Hooks(["huggingface"]), [], []
        made = streams(hooks)
        if state:
            hooks.load_state_dict(state)
        with hooks.loop(**declared) as loop:
            for _ in loop.epochs(epochs):
                for batch in loop.iterations(wrap(*made)):
                    seen.append(batch["id"].tolist())
                    states.append(json.loads(json.dumps(hooks.state_dict())))
        return seen, states

    return run


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_steady_pace_resumes_exactly_from_the_second_step_on(train, wrapper):
    seen, states = train(WRAPPERS[wrapper])
    unsure = []
    for done, state in enumerate(states[1:], 2):
        try:
            assert train(WRAPPERS[wrapper], state)[0] == seen[done:], done
        except StateError:
            unsure.append(done)
    assert unsure == []


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_save_after_the_first_step_is_exact_or_is_warned_of_and_refused(train, wrapper, caplog):
    seen, states = train(WRAPPERS[wrapper], epochs=1)
    if "a step" in wrapper or "one to two" in wrapper:
        assert "assumes that a step takes one batch" in caplog.text
        with pytest.raises(StateError, match="cannot be used"):
            train(WRAPPERS[wrapper], states[0], epochs=1)
    else:
        assert train(WRAPPERS[wrapper], states[0], epochs=1)[0] == seen[1:]


@pytest.mark.parametrize("sizes", [(1, 2), (2, 3, 1), (1, 1, 2)], ids=str)
def test_an_uneven_pace_is_warned_of_at_the_save_and_refused_at_the_resume(train, caplog, sizes):
    def wrap(a, b):
        return grouped(a, *sizes)

    seen, states = train(wrap, epochs=1)
    assert sum(map(len, seen)) == 36
    assert caplog.text.count("uneven number") == 1
    for state in states[2:-1]:
        with pytest.raises(StateError, match="uneven number"):
            train(wrap, state)


@pytest.mark.parametrize("depth", [2, 5])
def test_a_prefetcher_that_fills_slowly_resumes_exactly_once_it_has_settled(train, depth):
    def wrap(a, b):
        return filling_slowly(a, depth)

    seen, states = train(wrap)
    for done, state in enumerate(states[depth + 1 :], depth + 2):
        rest, later = train(wrap, state)
        assert rest == seen[done:], done
        if done == depth + 2:  # nor is it mistaken while it fills up again
            assert train(wrap, later[1])[0] == seen[done + 2 :]


def test_steps_that_each_draw_on_one_of_two_streams(train):
    def wrap(a, b):
        iterators = {"a": iter(a), "b": iter(b)}
        return (next(iterators[name]) for name in turns)

    turns = "abaabbbaba"
    seen, states = train(wrap, epochs=1)
    for done, state in enumerate(states[1:], 2):
        turns = "abaabbbaba"[done:]
        assert train(wrap, state, epochs=1)[0] == seen[done:]


@pytest.mark.parametrize(
    "wrap", [lambda s: grouped(s, 4), lambda s: prefetching(s, 3)], ids=["fours", "ahead"]
)
def test_a_step_or_a_prefetcher_may_span_two_passes(train, wrap):
    def endless(a, b):
        return islice(wrap(batch for _ in range(9) for batch in a), steps)

    steps = 24
    seen, states = train(endless, epochs=1)
    for done, state in enumerate(states[1:], 2):
        steps = 24 - done
        assert train(endless, state, epochs=1)[0] == seen[done:], done


def test_an_adapter_that_declares_nothing_counts_one_batch_a_step(train, caplog):
    _, states = train(WRAPPERS["four a step"], framework="other")
    assert states[2]["plugins"]["huggingface"]["streams"]["a"]["batches"] == 3
    assert caplog.text == ""


class Wrapped:
    def __init__(self, wrap, streams):
        self.wrap, self.streams = wrap, streams

    def __iter__(self):
        return iter(self.wrap(*self.streams))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrapper", ["four a step", "one to two", "three ahead"])
@pytest.mark.parametrize(
    ("framework", "options", "batches_a_save"),
    [
        ("ignite", {"epoch_length": 4}, 1),
        ("lightning", {"max_steps": 8}, 1),
        ("transformers", {"max_steps": 8}, 1),
        pytest.param(
            "transformers",
            {"max_steps": 2, "gradient_accumulation_steps": 2},
            2,
            marks=steps_leftover_gradients,
        ),
    ],
    ids=str,
)
def test_under_each_framework(streams, tmp_path, wrapper, framework, options, batches_a_save):
    def run(job):
        hooks, model = Hooks(["huggingface"]), Model()
        (tmp_path / job.folder).mkdir()
        RUNNERS[framework](job, hooks, model, Wrapped(WRAPPERS[wrapper], streams(hooks)), None)
        return model.seen

    if batches_a_save > 1:
        options = {**options, "max_steps": 6}
    unbroken = Job(framework, "", str(tmp_path / "whole"), epochs=2, options=options)
    seen = run(unbroken)
    for saved in (2, 3, 5):
        done = saved * batches_a_save
        if batches_a_save > 1 and wrapper == "four a step" and saved > 2:
            done -= 1  # the pass has five steps, so its last update has only one
        rest = run(replace(unbroken, folder=str(tmp_path / str(saved)), resume=unbroken.checkpoint(saved)))
        assert rest == seen[done:], saved
