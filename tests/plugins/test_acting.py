"""What `spike-guard`, `grad-norm` and `autosave` do beyond tests/adapters/test_acting.py."""

import math

import pytest
import torch

from trainhooks import ConfigError, Hooks, hookimpl
from trainhooks.plugins.autosave import Autosave
from trainhooks.plugins.grad_norm import GradNorm
from trainhooks.plugins.spike_guard import SpikeGuard
from trainhooks.testing import Recorder, check_plugin


def one_weight():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    model[0].weight.data.zero_()
    return model


def train(hooks, model, gradients):
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with hooks.loop(model=model, optimizers=[optimizer]) as loop:
        for gradient in loop.iterations(gradients):
            model[0].weight.grad = torch.full_like(model[0].weight, gradient)
            optimizer.step()


@pytest.mark.parametrize("plugin", [GradNorm, SpikeGuard, lambda: Autosave(1e-9, signals="SIGUSR1")])
def test_the_contract(plugin):
    check_plugin(plugin)


@pytest.mark.parametrize("make", [lambda: GradNorm(0), lambda: SpikeGuard(window=1)])
def test_bad_options_are_refused(make):
    with pytest.raises(ConfigError):
        make()


def skips(gradients):
    recorder = Recorder()
    train(Hooks([SpikeGuard(window=8), recorder]), one_weight(), gradients)
    return [iteration for iteration, _ in recorder.series("skipped_updates", "system")]


def test_spike_guard_skips_each_spike_but_accepts_a_small_or_a_lasting_rise(caplog):
    assert skips([1] * 8 + [1.1, 1e6, 50, math.nan, 1]) == [10, 11, 12]
    assert caplog.text.count("update skipped") == 3
    assert max(skips([1] * 8 + [10] * 30)) < 20


def test_spike_guard_skips_the_listed_steps_and_keeps_their_norms_out_of_the_recent_ones():
    hooks = Hooks([SpikeGuard(skip=[[2, 3], (5, 5)])])
    model = one_weight()
    train(hooks, model, [-1, -2, -4, -8, -16, -32])
    assert model[0].weight.item() == 1 + 8 + 32
    assert hooks.state_dict()["plugins"]["spike-guard"] == {"version": 1, "norms": [[1, 8, 32]], "skipped": 3}


@pytest.mark.parametrize("skip", [[2, 3], [[3, 2]], [[1]], [[0, 1]], [[1.5, 2]], "2-3"])
def test_steps_to_skip_must_be_ranges(skip):
    with pytest.raises(ConfigError, match="'skip'"):
        SpikeGuard(skip=skip)


def test_grad_norm_logs_every_nth_step_and_a_true_nan_reaches_the_guard():
    recorder = Recorder()
    with pytest.raises(FloatingPointError, match="grad_norm"):
        train(Hooks([GradNorm(2), recorder, "nan-guard"]), one_weight(), [1, -2, 3, math.nan])
    assert recorder.series("grad_norm", "system")[0] == (2, 2)


def test_the_norm_is_seen_before_a_plugin_that_clips_whatever_their_order():
    class Clip:
        @hookimpl
        def on_gradients(self, run):
            torch.nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)

    train(
        Hooks([Clip(), GradNorm(), SpikeGuard(window=2), recorder := Recorder()]), one_weight(), [3, 3, 900]
    )
    assert recorder.series("grad_norm", "system") == [(1, 3), (2, 3), (3, 900)]
    assert recorder.series("skipped_updates", "system") == [(3, 1)]
