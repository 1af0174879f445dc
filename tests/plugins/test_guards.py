"""Each guard gives the same outcome under every adapter. Two ranks are in `adapters/test_ranks.py`."""

import contextlib
import gc
import logging
import math
import os
import signal
import threading

import pytest
import torch

from tests.support.frameworks import DRIVERS, Job
from tests.support.outline import outline
from trainhooks import ConfigError, Hooks, StateError, hookimpl
from trainhooks.plugins.early_stop import EarlyStop
from trainhooks.plugins.monitor import Monitor
from trainhooks.plugins.nan_guard import NanGuard
from trainhooks.plugins.time_limit import TimeLimit
from trainhooks.testing import Recorder


@pytest.fixture(params=DRIVERS)
def train(request, tmp_path):
    def train(*plugins, **job):
        train.recorder = Recorder()
        DRIVERS[request.param](Hooks([*plugins, train.recorder], strict=True), Job(tmp_path, **job)).train()
        return outline(train.recorder)

    return train


class At:
    def __init__(self, iteration, deed):
        self.iteration, self.deed = iteration, deed

    @hookimpl
    def on_iteration_end(self, iteration):
        if iteration == self.iteration:
            self.deed()


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def advance(self, seconds=61):
            self.now += seconds

    monkeypatch.setattr("trainhooks.plugins.time_limit.time", clock := Clock())
    return clock


def test_early_stop(train):
    # Accuracy goes 4.25, 4.78, 4.85, 4.86: the last two gains are too small.
    found = train(EarlyStop("accuracy", mode="max", patience=2, min_delta=0.1), epochs=9)
    assert found == "( [ 1 2 3 val ] [ 4 5 6 val ] [ 7 8 9 val ] [ 10 11 12 val ] stopped )"


def test_nan_guard_fails_the_run(train):
    with pytest.raises(FloatingPointError, match="train metric 'loss' is nan at iteration 2"):
        train(NanGuard(), values=(2.0, math.nan, 2.0))
    assert outline(train.recorder) == "( [ 1 failed )"


def test_nan_guard_stops_the_run(train):
    assert train(NanGuard(action="stop"), values=(2.0, math.inf, 2.0), validate=None) == "( [ 1 2 ] stopped )"
    assert "'loss' is inf at iteration 2" in train.recorder.runs[0].stop_reason


def test_time_limit_at_its_budget(train, clock):
    assert train(At(4, clock.advance), TimeLimit(60), validate=None) == "( [ 1 2 3 ] [ 4 ] stopped )"


def test_time_limit_on_sigterm(train):
    before = signal.getsignal(signal.SIGTERM)
    terminate = At(4, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert train(terminate, TimeLimit(signals=["term"]), validate=None) == "( [ 1 2 3 ] [ 4 ] stopped )"
    assert (train.recorder.runs[0].stop_reason, signal.getsignal(signal.SIGTERM)) == (
        "received SIGTERM",
        before,
    )


def test_monitor(train):
    callbacks = list(gc.callbacks)
    train(At(5, lambda: gc.collect(0)), Monitor(interval=3600))
    for name in ("iterations_per_second", "memory_mb"):
        assert [(n, value > 0) for n, value in train.recorder.series(name, "system")] == [
            (3, True),
            (6, True),
        ]
    assert train.recorder.series("gc_seconds", "system")[1][1] > 0
    assert gc.callbacks == callbacks


def test_log(train, caplog):
    caplog.set_level(logging.INFO, "trainhooks.plugins.log")
    train("log")
    start, first, _, end = [r.message for r in caplog.records if r.name == "trainhooks.plugins.log"]
    assert start.startswith("run started kind=fit")
    assert first.startswith("epoch ended epoch=1 iteration=3")
    assert " train/loss=12.25 " in first
    assert " val/accuracy=4.25" in first
    assert end.startswith("run completed iteration=6")


def validate(hooks, *values, name="loss"):
    with hooks.loop() as loop:
        for value, _ in zip(values, loop.epochs(99), strict=False):
            list(loop.iterations([0]))
            loop.log_metrics({name: value}, "val")
            if loop.should_stop():
                break
    return loop.run.stop_reason


def test_early_stop_keeps_its_patience_over_a_resume_but_not_into_a_new_run():
    first, second = (Hooks([EarlyStop(patience=3)]) for _ in range(2))
    assert validate(first, 1.0, 2.0, math.nan) is None
    second.load_state_dict(first.state_dict())
    assert validate(second, 1.0) == "val loss did not improve on 1.0 in 3 checks"
    assert validate(first, 5.0, 5.0) is None


def test_early_stop_names_the_metrics_that_did_appear(caplog):
    validate(Hooks(["early-stop"]), 1.0, 2.0, name="cost")
    assert caplog.messages == ["early-stop has not seen its metric metric=loss stage=val seen='cost (val)'"]


@pytest.mark.parametrize(
    ("plugin", "name", "stops_while_rising"),
    [
        (EarlyStop(), "val_loss", True),
        (EarlyStop(), "val/loss", True),
        (EarlyStop("val_mean_dice"), "val_mean_dice", False),
        (EarlyStop("dice", mode="min"), "val_dice", True),
        (EarlyStop("cost"), "cost", True),
    ],
)
def test_early_stop_finds_its_metric_and_its_direction_by_name(plugin, name, stops_while_rising):
    assert bool(validate(Hooks([plugin]), 1, 2, 3, 4, name=name)) == stops_while_rising
    assert bool(validate(Hooks([plugin]), 4, 3, 2, 1, name=name)) != stops_while_rising


@pytest.mark.parametrize("how", ["announced", "unannounced", "in training"])
def test_early_stop_counts_evaluations_by_their_mean_and_not_their_batches(how):
    stage = "train" if how == "in training" else "val"
    epochs = [(1, 5, 6), (9, 1, 1), (9, 1, 0), (1, 2, 9), (0, 0, 0)]
    with Hooks([EarlyStop(patience=1, stage=stage)]).loop() as loop:
        for epoch in loop.epochs(5):
            for loss in loop.iterations(epochs[epoch - 1]):
                loop.log_metrics({"loss": loss})
            with loop.evaluation() if how == "announced" else contextlib.nullcontext():
                for loss in epochs[epoch - 1]:
                    loop.log_metrics({"loss": loss}, "val")
    assert loop.run.epoch == 4
    assert loop.run.stop_reason == f"{stage} loss did not improve on {10 / 3} in 1 checks"


@pytest.mark.parametrize(("patience", "trains"), [(2, False), (3, True)])
def test_a_job_that_stopped_early_stays_stopped_unless_its_patience_is_raised(patience, trains):
    first = Hooks([EarlyStop(patience=2)])
    assert validate(first, 1.0, 2.0, 2.0)
    second = Hooks([EarlyStop(patience=patience)])
    second.load_state_dict(first.state_dict())
    with second.loop() as loop:
        batches = [batch for _ in loop.epochs(9) for batch in loop.iterations([0])]
    assert bool(batches) == trains


def test_nan_guard_leaves_out_what_it_is_told_to_ignore():
    hooks = Hooks([NanGuard(ignore=["grad_norm"])], log_every=2)
    with hooks.loop() as loop:
        for loss in loop.iterations([2.0, 1.0]):
            loop.log_metrics({"loss": loss, "grad_norm": math.inf})
    assert (loop.run.iteration, loop.run.stop_reason) == (2, None)


@pytest.mark.parametrize("framework", DRIVERS)
def test_nan_guard_sees_a_loss_that_log_every_leaves_out(framework, tmp_path):
    job = Job(tmp_path, values=(2.0, math.nan, 2.0), validate=None)
    with pytest.raises(FloatingPointError, match="'loss' is nan at iteration 2"):
        DRIVERS[framework](Hooks(["nan-guard"], log_every=10), job).train()
    assert len(job.losses) <= 3


def test_nan_guard_raises_before_a_checkpoint_that_follows_an_unlogged_nan():
    hooks = Hooks(["nan-guard"], log_every=10)
    with pytest.raises(FloatingPointError), hooks.loop() as loop:
        for loss in loop.iterations([math.nan]):
            loop.log_metrics({"loss": loss})
            hooks.state_dict()
            pytest.fail("it would have been saved")


def test_the_budget_spans_a_processs_runs_and_is_not_saved(clock):
    first, requeued = (Hooks([TimeLimit(60)]) for _ in range(2))
    assert validate(first, 1.0) is None
    clock.advance()
    assert validate(first, 1.0) == "time limit of 60 seconds reached"
    requeued.load_state_dict(first.state_dict())
    assert validate(requeued, 1.0) is None


def test_signals_off_the_main_thread_are_reported(caplog):
    thread = threading.Thread(target=validate, args=(Hooks([TimeLimit(signals=["SIGUSR1"])]), 1.0))
    thread.start()
    thread.join()
    assert "not on the main thread" in caplog.text


def test_a_forked_child_still_dies_of_sigterm():
    with Hooks([TimeLimit(signals=["SIGTERM"])]).loop():
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("plugin", "options", "message"),
    [
        (EarlyStop, {"mode": "best"}, "'min' or 'max'"),
        (EarlyStop, {"patience": 0}, "'patience'"),
        (EarlyStop, {"min_delta": -1}, "'min_delta'"),
        (NanGuard, {"action": "warn"}, "'fail' or 'stop'"),
        (TimeLimit, {"seconds": 0}, "'seconds' must be"),
        (TimeLimit, {"seconds": "1h"}, "a number above 0"),
        (TimeLimit, {"signals": ["SIGKILL"]}, "cannot catch"),
        (Monitor, {"interval": -1}, "0 or more"),
    ],
)
def test_wrong_options_are_refused(plugin, options, message):
    with pytest.raises(ConfigError, match=message):
        plugin(**options)


def test_an_epochs_log_line_has_no_value_of_an_earlier_epoch(caplog):
    caplog.set_level(logging.INFO, "trainhooks.plugins.log")
    validate(Hooks(["monitor", "log"]), 1.0, 2.0)
    assert ["system/" in message for message in caplog.messages] == [False, False, False, True]


def test_nan_guard_lets_a_class_without_a_score_be():
    with Hooks(["nan-guard"]).loop() as loop:
        loop.log_metrics({"dice": [0.5, math.nan]}, "val")
    assert loop.run.stop_reason is None


@pytest.mark.parametrize(("action", "error"), [("fail", FloatingPointError), ("stop", StateError)])
def test_nan_guard_gives_no_state_for_weights_that_no_loss_has_shown_to_be_bad(action, error):
    model = torch.nn.Linear(1, 1)
    model.bias.data.fill_(-math.inf)  # by design, as in a mask
    hooks = Hooks([NanGuard(action=action)])
    with pytest.raises(error, match="'weight' is not finite"), hooks.loop(model=model) as loop:
        hooks.state_dict()
        for _ in loop.iterations([0]):
            model.weight.data.fill_(math.inf)
            hooks.state_dict()
    with pytest.raises(StateError, match="keep the last checkpoint"):
        hooks.state_dict()


def test_nan_guard_finds_the_weights_by_their_update_if_nothing_is_named():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight])
    hooks = Hooks(["nan-guard"])
    with pytest.raises(FloatingPointError, match="a weight is nan at iteration 2"), hooks.loop() as loop:
        for gradient in loop.iterations([1.0, math.nan, 1.0]):
            weight.grad = torch.tensor([gradient])
            optimizer.step()
            hooks.state_dict()
