import io
import json
import pickle
from pathlib import Path

import pytest

from tests.support.optional_torch import needs_torch, torch
from tests.support.outline import outline
from tests.support.plugins import Act, Counter
from trainhooks import Hooks, StateError
from trainhooks.plugins.early_stop import EarlyStop
from trainhooks.testing import Recorder


def train(hooks, data="abc", epochs=2):
    seen = []
    with hooks.loop() as loop:
        for _ in loop.epochs(epochs):
            seen += loop.iterations(data() if callable(data) else data)
    return "".join(seen)


def restored(state, *plugins):
    hooks = Hooks([Recorder(), *plugins])
    if torch:
        torch.save(state, file := io.BytesIO())
        hooks.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    else:
        hooks.load_state_dict(json.loads(json.dumps(state)))
    return hooks


@pytest.mark.parametrize("stop_at", range(1, 7))
def test_a_list_resumes_on_the_right_batch_after_a_stop_anywhere(stop_at):
    first = Hooks([Act("iteration_end", stop_at)])
    before = train(first)
    second = restored(first.state_dict())
    assert before + train(second) == "abcabc"
    assert "[ ]" not in outline(second.plugin("Recorder"))
    assert second.state_dict()["progress"]["iteration"] == 6


@pytest.mark.parametrize(
    ("data", "expected"), [(dict.fromkeys("abc"), "ababc"), (lambda: iter("abc"), "abcabc")]
)
def test_other_data_is_cut_to_its_length_or_read_as_it_comes(data, expected):
    first = Hooks([Act("iteration_end", 1)])
    train(first)
    assert train(restored(first.state_dict()), data) == expected


def test_state_saved_in_a_loops_body_counts_that_batch_but_not_in_an_exception_handler():
    hooks = Hooks([Counter()])
    with hooks.loop() as loop:
        try:
            for batch in loop.iterations("abc"):
                if batch == "b":
                    raise MemoryError
                after_step = hooks.state_dict()
        except MemoryError:
            after_failure = hooks.state_dict()
    assert {**after_step, "ranks": ()} == {**after_failure, "ranks": ()}
    assert (after_step["progress"]["iteration"], after_step["plugins"]) == (1, {"Counter": {"count": 1}})


def test_a_version_1_state_opens_whole():
    state = json.loads((Path(__file__).parent / "state-v1.json").read_text())
    hooks = restored(state, EarlyStop("accuracy", mode="max"))
    assert [hooks.state_dict()[key] for key in ("progress", "plugins")] == [
        state["progress"],
        state["plugins"],
    ]
    assert train(hooks, epochs=2) == "bc"


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"model": {}}, "not what hooks.state_dict"),
        (None, "not what hooks.state_dict"),
        ({"version": 3, "plugins": {}}, "upgrade trainhooks"),
        ({"version": 1, "plugins": {}, "progress": {"iteration": "3"}}, "damaged"),
    ],
)
def test_state_that_cannot_be_read_is_refused(state, message):
    with pytest.raises(StateError, match=message):
        Hooks().load_state_dict(state)


@needs_torch
def test_state_that_is_not_plain_is_named_and_costs_only_its_own_part(caplog):
    odd = Counter()
    odd.count = [torch.ones(1).numpy()]
    assert Hooks([odd, Counter()]).state_dict()["plugins"] == {"Counter-2": {"count": 0}}
    assert "['count'][0] is of type ndarray" in caplog.text
    with pytest.raises(StateError, match="plain data"):
        Hooks([odd], strict=True).state_dict()


def test_hooks_pickle_before_in_and_after_a_run():
    hooks = pickle.loads(pickle.dumps(Hooks([Counter(), Recorder()], params={"lr": 1})))
    with hooks.loop() as loop:
        list(loop.iterations("ab"))
        assert pickle.loads(pickle.dumps(hooks)).plugin("Counter").count == 2
    copy = pickle.loads(pickle.dumps(hooks))
    train(copy)
    assert (hooks.plugin("Counter").count, copy.plugin("Counter").count) == (2, 8)


def test_a_validation_may_come_between_the_load_and_the_training():
    first = Hooks([Act("iteration_end", 4)])
    train(first)
    second = restored(first.state_dict())
    with second.loop("validate"):
        pass
    assert (train(second), train(second)) == ("bc", "abcabc")


def test_loading_in_mid_run_is_reported(caplog):
    hooks = Hooks()
    with hooks.loop():
        hooks.load_state_dict(hooks.state_dict())
    assert "load it before" in caplog.text


@needs_torch
def test_tensors_in_a_plugins_state_are_copied_and_survive_a_checkpoint():
    saving, loading = Counter(), Counter()
    saving.count = {"weights": torch.nn.Parameter(torch.tensor([1.0, 2.0], dtype=torch.bfloat16))}
    state = Hooks([saving]).state_dict()
    saving.count["weights"].data.zero_()
    restored(state, loading)
    assert (loading.count["weights"].tolist(), loading.count["weights"].dtype) == ([1, 2], torch.bfloat16)


def last_run(hooks, kind="fit"):
    with hooks.loop(kind) as loop:
        if kind == "fit":
            list(loop.iterations("a"))
    return loop.run


def test_a_fit_shares_its_job_with_its_tests_and_resumes():
    hooks = Hooks(name="small")
    fit, test = last_run(hooks), last_run(hooks, "test")
    state = hooks.state_dict()
    resume, again = last_run(restored(state)), last_run(hooks)
    renamed = Hooks(name="large")
    renamed.load_state_dict(state)
    other = last_run(renamed)
    assert [(run.job_id, run.parent_id, run.name) for run in (fit, test, resume, again, other)] == [
        (fit.id, None, "small"),
        (fit.id, fit.id, "small"),
        (fit.id, fit.id, "small"),
        (again.id, None, "small"),
        (other.id, fit.id, "large"),
    ]
