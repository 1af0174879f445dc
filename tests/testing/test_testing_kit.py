import contextlib
import math
import threading

import pytest

from tests.support.optional_torch import needs_torch
from trainhooks import Hooks, hookimpl
from trainhooks.plugins.time_limit import TimeLimit
from trainhooks.testing import Event, Recorder, check_adapter, check_plugin


@pytest.mark.parametrize("name", ["gc", "log", "early-stop", "nan-guard", "monitor", "huggingface"])
@pytest.mark.slow
def test_built_in_plugins_pass(name):
    if name == "huggingface":
        pytest.importorskip("datasets")
    check_plugin(lambda: Hooks([name]).plugin(name))


def test_time_limit_and_the_recorder_pass():
    check_plugin(lambda: TimeLimit(60, signals=["SIGUSR1"]))
    check_plugin(Recorder)


class KeepsALock:
    @hookimpl
    def on_run_start(self):
        self.lock = threading.Lock()


class OpensEarly(KeepsALock):
    def __init__(self):
        self.lock = threading.Lock()


class Rounds:
    @hookimpl
    def on_metrics(self, metrics):
        math.floor(metrics.get("loss", 0))


class AssumesLoss:
    @hookimpl
    def on_metrics(self, metrics):
        metrics["loss"]


class AssumesABatch:
    @hookimpl
    def on_iteration_end(self):
        self.seen = True

    @hookimpl
    def on_run_end(self):
        assert self.seen


class StateNeedsAStart:
    @hookimpl
    def on_run_start(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Forgets(StateNeedsAStart):
    count = 0

    @hookimpl
    def on_iteration_end(self):
        self.count += 1

    def load_state_dict(self, state):
        pass


class Wipes(StateNeedsAStart):
    count = 0

    @hookimpl
    def on_iteration_end(self):
        self.count += 1


class WorksOnce:
    used = False

    @hookimpl
    def on_run_start(self):
        assert not self.used
        self.used = True


class Unmarked:
    def on_metrics(self): ...


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plugin", "words"),
    [
        (KeepsALock, "does not pickle after a run.*on_run_end"),
        (OpensEarly, "does not pickle before a run.*on_run_start"),
        (Rounds, "NaN.*it raised ValueError.*in on_metrics"),
        (AssumesLoss, "a test run: it raised KeyError"),
        (AssumesABatch, "step fails.*on_run_end: AttributeError"),
        (StateNeedsAStart, "before a run: it raised AttributeError"),
        (Forgets, "resumed run: load_state_dict did not restore"),
        (Wipes, "resumed run: on_run_start wiped the state"),
        (WorksOnce, "second run"),
        (Unmarked, "put @hookimpl above it"),
    ],
)
def test_broken_plugins_fail_in_plain_words(plugin, words):
    with pytest.raises(AssertionError, match=words):
        check_plugin(plugin)


def test_a_thread_left_running_is_found(monkeypatch):
    monkeypatch.setattr("trainhooks.testing._plugin_check._THREAD_GRACE_SECONDS", 0.01)
    release = threading.Event()

    class Leaks:
        @hookimpl
        def on_run_start(self):
            threading.Thread(target=release.wait, name="uploader").start()

    try:
        with pytest.raises(AssertionError, match="left the thread 'uploader' running"):
            check_plugin(Leaks)
    finally:
        release.set()


def adapter_with(flaw):
    def train(hooks, job):
        with contextlib.suppress(ArithmeticError if flaw == "swallows" else ()), hooks.loop() as loop:
            for epoch in range(job.epochs):
                if loop.should_stop():
                    return
                loop.start_epoch(epoch if flaw == "from zero" else epoch + 1)
                for batch in job.batches:
                    if loop.should_stop() and flaw != "stops late":
                        return
                    loss = job.step(batch) / (2 if flaw == "scaled" else 1)
                    loop.log_metrics({"loss": loss}, scope="batch")
                    loop.end_iteration()
                if flaw == "validates late":
                    loop.end_epoch()
                loop.log_metrics(job.validate(), "val")
                loop.end_epoch()

    return train


def acting_adapter(flaw):
    def train(hooks, job):
        torch = pytest.importorskip("torch")
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with hooks.loop(model=model, optimizers=[optimizer]) as loop:
            for _ in loop.epochs(job.epochs):
                for batch in loop.iterations(job.batches):
                    loss = job.step(batch)
                    model(torch.ones(1)).backward()
                    optimizer.step()
                    model.bias.data += flaw == "updates by itself"
                    loop.log_metrics({"loss": loss})
                with loop.evaluation("val"):
                    metrics = job.validate()
                    if flaw != "metrics outside":
                        loop.log_metrics(metrics, "val")
                if flaw == "metrics outside":
                    loop.log_metrics(metrics, "val")

    return train


@pytest.mark.parametrize(
    ("flaw", "words"), [("updates by itself", "weights changed"), ("metrics outside", "got `e1 i3 eval_end")]
)
def test_an_adapter_that_reports_live_events_is_held_to_them(flaw, words):
    with pytest.raises(AssertionError, match=words):
        check_adapter(acting_adapter(flaw))


@needs_torch
def test_a_plugin_that_acts_is_given_a_model_and_must_work_on_every_rank():
    class Clip:
        @hookimpl
        def on_gradients(self, run):
            run.model.missing()

    with pytest.raises(AssertionError, match=r"(?s)no attribute 'missing'.*all_ranks = True"):
        check_plugin(Clip)


def test_a_correct_adapter_passes():
    check_adapter(adapter_with(None))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("swallows", "ArithmeticError was swallowed"),
        ("from zero", "count from 1"),
        ("stops late", "a stop from on_iteration_end: expected `e2 i4 epoch_end`"),
        ("scaled", "loss=7`, but got `.*loss=3.5`"),
        ("validates late", "accuracy=0.375`, but got `e1 i3 epoch_end`"),
    ],
)
def test_broken_adapters_fail_in_plain_words(flaw, words):
    with pytest.raises(AssertionError, match=words):
        check_adapter(adapter_with(flaw))


START, END = Event("run_start", 0, 0), Event("run_end", 0, 1, {"status": "completed"})
EPOCH = Event("epoch_start", 0, 1)


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ([EPOCH], "outside a run"),
        ([START], "never ended"),
        ([START, START], "inside another"),
        ([START, Event("iteration_end", 1, 0)], "outside an epoch"),
        ([START, EPOCH, Event("iteration_end", 2, 1)], "should carry iteration 1"),
        ([START, EPOCH, END], "inside an epoch"),
        ([START, EPOCH, Event("epoch_end", 0, 1), EPOCH], "did not go up"),
    ],
)
def test_the_recorder_finds_a_broken_grammar(events, words):
    recorder = Recorder()
    recorder.events = events
    with pytest.raises(AssertionError, match=words):
        recorder.check()


@pytest.mark.parametrize("need", ["model", "weights", "gradients"])
def test_a_plugin_that_only_requires_the_model_gets_one(need):
    pytest.importorskip("torch")
    NeedsModel.need = need
    check_plugin(NeedsModel)


class NeedsModel:
    @hookimpl
    def on_run_start(self, run):
        run.require(self.need, plugin="needs-model")
