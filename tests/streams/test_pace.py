"""Whatever lies between a stream and the loop, a resume is exact or is refused."""

import json
import queue
import threading
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain, cycle, islice

import pytest
import torch

from tests.streams.documents import Memory, numbers
from tests.streams.jobs import RUNNERS, Job, Model
from tests.streams.test_order import prefetching
from tests.support.versions import steps_leftover_gradients
from trainhooks import Hooks, StateError
from trainhooks.streams import mix


def joined(batches):
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def copied(batches):
    """As a move to a device does, so that no batch arrives as it was handed out."""
    return (joined([batch]) for batch in batches)


def halves(batches):
    return (
        {name: column.chunk(2)[at] for name, column in batch.items()} for batch in batches for at in (0, 1)
    )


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
    def fill():
        try:
            for batch in batches:
                waiting.put(batch)
        finally:
            waiting.put(None)

    waiting = queue.Queue(4)
    filled = Future()
    threading.Thread(target=lambda: _settle(filled, fill), daemon=True).start()
    yield from iter(waiting.get, None)
    filled.result()


def _settle(future, work):
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


def one_to_two(a, b):
    b = iter(b)
    return map(joined, zip(a, b, b, strict=False))


WRAPPERS = {
    "four a step": lambda a, b: grouped(a, 4),
    "three ahead": lambda a, b: prefetching(a, 3),
    "three ahead, copied": lambda a, b: prefetching(copied(a), 3),
    "two a step and three ahead": lambda a, b: grouped(prefetching(a, 3), 2),
    "one to two": one_to_two,
    "one to two, read ahead": lambda a, b: prefetching(one_to_two(a, b), 2),
    "bursts": lambda a, b: in_bursts(a, 4),
    "uneven bursts": lambda a, b: in_bursts(a, 2, 5, 3),
    "a thread": lambda a, b: on_a_thread(a),
    "filling slowly": lambda a, b: filling_slowly(a, 5),
    "one after the other": lambda a, b: chain(a, b),
}
READ_AGAIN = {
    "bursts, copied": lambda a, b: in_bursts(copied(a), 4),
    "a thread, copied": lambda a, b: on_a_thread(copied(a)),
    "joined after a thread": lambda a, b: grouped(on_a_thread(a), 3),
    "halves": lambda a, b: halves(a),
    "halves beside whole ones": lambda a, b: map(joined, zip(b, halves(a), strict=False)),
    "one or two": lambda a, b: grouped(a, 1, 2),
    "two, three or one": lambda a, b: grouped(a, 2, 3, 1),
    "three, one or two": lambda a, b: grouped(a, 3, 1, 2),
    "each twice": lambda a, b: (batch for batch in a for _ in range(2)),
    "two of three": lambda a, b: (batch for at, batch in enumerate(a) if at % 3),
    "one after the other, read ahead": lambda a, b: in_bursts(copied(chain(a, b)), 4),
}


def streams(hooks, transform=None, batch_size=2, **options):
    return [
        hooks.read_dataset(pieces, shuffle=True, name=name).to_torch(
            transform, batch_size=batch_size, **options
        )
        for name, pieces in (("a", numbers(0, 36, 36)), ("b", numbers(100, 172, 72)))
    ]


def train(wrap, state=None, epochs=2, make=streams, **declared):
    """The ids of each step, and the state after it: in a resumed run, after the first two."""
    hooks, seen, states = Hooks([Memory()]), [], []
    made = make(hooks)
    if state:
        hooks.load_state_dict(state)
    with hooks.loop(**declared) as loop:
        for _ in loop.epochs(epochs):
            for batch in loop.iterations(wrap(*made)):
                seen.append(batch["id"].tolist())
                if not state or len(states) < 2:
                    states.append(json.loads(json.dumps(hooks.state_dict())))
    return seen, states


def some(states, first):
    """The numbers and states of the steps around each epoch's start and end, and of a few between."""
    half = len(states) // 2
    chosen = {
        *range(first, first + 3),
        *range(half - 1, half + 4),
        *range(first, len(states), 7),
        len(states) - 1,
    }
    return [(done, states[done - 1]) for done in sorted(chosen) if first <= done < len(states)]


def position(state):
    return dict(state["plugins"])["Memory"]["streams"]["a"]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_steady_pace_resumes_exactly_and_by_its_position(wrapper):
    seen, states = train(WRAPPERS[wrapper])
    for done, state in some(states, 1):
        assert train(WRAPPERS[wrapper], state)[0] == seen[done:], done
    assert all(not one["replay"] or one["replay"][1] < 4 for one in map(position, states))


@pytest.mark.parametrize("wrapper", READ_AGAIN)
def test_any_other_code_resumes_exactly_by_reading_again(wrapper):
    wrap = READ_AGAIN[wrapper]
    seen, states = train(wrap)
    # After one step, such code has not yet shown itself.
    for done, state in some(states, 4):
        rest, later = train(wrap, state)
        assert rest == seen[done:], done
        if done % 5 == 0 and len(later) > 1:
            assert train(wrap, later[1])[0] == seen[done + 2 :], done


@pytest.mark.parametrize(
    ("wrap", "done"), [(READ_AGAIN["halves"], 1), (lambda a, b: filling_slowly(copied(a), 5), 3)]
)
def test_a_pace_that_was_taken_on_trust_is_refused_when_the_resumed_run_breaks_it(wrap, done):
    with pytest.raises(StateError, match="does not keep the pace"):
        train(wrap, train(wrap)[1][done - 1])


@pytest.mark.parametrize("steps", [1, 4])
def test_batches_that_were_skipped_once_stay_skipped(steps):
    whole, _ = train(lambda a, b: a, epochs=1)
    state = train(lambda a, b: islice(a, 5, None))[1][steps - 1]
    assert train(lambda a, b: a, state, epochs=1)[0] == whole[5 + steps :]
    state = train(lambda a, b: copied(islice(a, 5, None)))[1][steps - 1]
    with pytest.raises(StateError, match="Resume with the same code"):
        train(lambda a, b: copied(a), state)


def test_a_declared_pace_needs_no_reading_again_and_allows_another_batch_size():
    wrap = READ_AGAIN["joined after a thread"]
    seen, states = train(wrap, epochs=1, make=partial(streams, per_step=3))
    assert [position(state)["batches"] for state in states] == [3, 6, 9, 12, 15, 18]
    assert train(lambda a, b: a, states[0], 1, partial(streams, batch_size=6))[0] == seen[1:]
    uneven = READ_AGAIN["halves"]
    with pytest.raises(StateError, match="same batch size"):
        train(uneven, train(uneven)[1][2], make=partial(streams, batch_size=6))


def test_a_long_way_back_is_warned_of_once(caplog):
    def endless(hooks):
        return [mix([hooks.read_dataset(numbers(0, 9, 3))], name="a").to_torch(batch_size=2)]

    seen, states = train(lambda a: islice(halves(a), 80), epochs=1, make=endless)
    assert caplog.text.count("per_step") == 1
    assert train(lambda a: islice(halves(a), 80), states[70], 1, endless)[0] == seen[71:]


@pytest.mark.parametrize("passed_on", [iter, copied])
def test_steps_that_each_draw_on_one_of_two_streams(passed_on):
    def wrap(a, b):
        iterators = {"a": iter(a), "b": iter(b)}
        return passed_on(next(iterators[name]) for name in turns)

    turns = "abaabbbaba"
    seen, states = train(wrap, epochs=1)
    for done, state in enumerate(states, 1):
        turns = "abaabbbaba"[done:]
        assert train(wrap, state, epochs=1)[0] == seen[done:]


@pytest.mark.parametrize(("other", "every"), [(0, 1), (1, 1), (1, 3)], ids=["same", "other", "now and then"])
def test_a_step_may_take_further_batches_itself(other, every):
    def run(state=None):
        hooks, seen, states = Hooks([Memory()], exact_resume=False), [], []
        iterators = list(map(iter, streams(hooks)))
        if state:
            hooks.load_state_dict(state)
        with hooks.loop() as loop:
            for batch in loop.iterations(iterators[0]):
                further = [] if loop.run.iteration % every else [next(iterators[other])]
                seen.append(joined([batch, *further])["id"].tolist())
                states.append(hooks.state_dict())
        return seen, states

    seen, states = run()
    for done, state in enumerate(states[1:], 2):
        assert run(state)[0] == seen[done:], done


@pytest.mark.parametrize(
    "wrap",
    [lambda s: grouped(s, 4), lambda s: prefetching(s, 3), lambda s: grouped(s, 3, 4)],
    ids=["fours", "ahead", "uneven"],
)
def test_a_step_or_a_prefetcher_may_span_several_passes(wrap):
    def endless(a, b):
        return wrap(batch for _ in range(99) for batch in a)

    def first_steps(state=None):
        hooks, seen, states = Hooks([Memory()], exact_resume=False), [], []
        batches = endless(*streams(hooks))
        if state:
            hooks.load_state_dict(state)
        with hooks.loop() as loop:
            for batch in loop.iterations(batches):
                seen.append(batch["id"].tolist())
                states.append(hooks.state_dict())
                if loop.run.iteration == 24:
                    break
        return seen, states

    seen, states = first_steps()
    for done, state in some(states, 1):
        assert first_steps(state)[0] == seen[done:], done


def test_an_adapter_that_declares_nothing_is_taken_to_read_nothing_ahead():
    _, states = train(WRAPPERS["four a step"], framework="other")
    assert position(states[2])["batches"] == 12


def test_a_save_between_accumulated_batches_stands_at_the_last_update():
    hooks, model = Hooks([Memory()]), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    batches, _ = streams(hooks)
    saved = []
    with hooks.loop(model=model, optimizers=[optimizer]) as loop:
        for number, _ in enumerate(loop.iterations(islice(batches, 9)), 1):
            model(torch.ones(1)).backward()
            if number % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if number >= 4:
                saved.append(position(hooks.state_dict())["batches"])
    assert saved == [4, 4, 4, 4, 8, 8]


class Wrapped:
    def __init__(self, wrap, streams):
        self.wrap, self.streams = wrap, streams

    def __iter__(self):
        return iter(self.wrap(*self.streams))


def with_x(batch):
    return {**batch, "x": torch.stack([batch["id"] / 64, batch["id"] % 7 / 7], 1)}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("wrapper", ["four a step", "one to two", "three ahead", "a thread, copied"])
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
def test_under_each_framework(tmp_path, wrapper, framework, options, batches_a_save):
    def run(job):
        hooks, model = Hooks([Memory()]), Model()
        made = streams(hooks, with_x)
        (tmp_path / job.folder).mkdir()
        RUNNERS[framework](job, hooks, model, Wrapped((WRAPPERS | READ_AGAIN)[wrapper], made), None)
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
