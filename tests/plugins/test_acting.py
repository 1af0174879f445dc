"""What `ema`, `spike-guard`, `grad-norm` and `autosave` do beyond tests/adapters/test_acting.py."""

import math

import pytest
import torch

from trainhooks import ConfigError, Hooks, StateError, hookimpl
from trainhooks.plugins.autosave import Autosave
from trainhooks.plugins.ema import EMA
from trainhooks.plugins.grad_norm import GradNorm
from trainhooks.plugins.spike_guard import SpikeGuard
from trainhooks.testing import Recorder, check_plugin


def one_weight(dtype=torch.float32):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False, dtype=dtype))
    model[0].weight.data.zero_()
    return model


def train(hooks, model, gradients, after=lambda loop: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with hooks.loop(model=model, optimizers=[optimizer]) as loop:
        for gradient in loop.iterations(gradients):
            model[0].weight.grad = torch.full_like(model[0].weight, gradient)
            optimizer.step()
        after(loop)


@pytest.mark.parametrize("plugin", [GradNorm, EMA, SpikeGuard, lambda: Autosave(1e-9, signals="SIGUSR1")])
def test_the_contract(plugin):
    check_plugin(plugin)


@pytest.mark.parametrize(
    "make", [lambda: GradNorm(0), lambda: EMA(2), lambda: SpikeGuard(window=1), Autosave]
)
def test_bad_options_are_refused(make):
    with pytest.raises(ConfigError):
        make()


def test_a_checkpoint_inside_an_evaluation_holds_the_trained_weights_and_a_later_test_sees_the_average():
    hooks, model, saved = Hooks([EMA(0.5)]), one_weight(), {}

    def evaluate(loop):
        with torch.inference_mode(), loop.evaluation("val"):
            saved.update(seen=model[0].weight.item(), hooks=hooks.state_dict())
            saved.update(model=model.state_dict()["0.weight"], layer=model[0].state_dict()["weight"])

    train(hooks, model, [-8, -8], evaluate)
    assert (saved["seen"], saved["model"], saved["layer"], model[0].weight.item()) == (10, 16, 16, 16)
    later, fresh = Hooks(["ema"]), one_weight()
    later.load_state_dict(saved["hooks"])
    with later.loop("test", model=fresh) as loop, loop.evaluation("test"):
        assert fresh[0].weight.item() == 10
    with pytest.raises(StateError, match="another model"):
        later.plugin("ema").copy_to(torch.nn.Linear(1, 1))


def test_the_average_of_half_precision_weights_moves_and_frozen_weights_are_left_out():
    hooks, model = (
        Hooks([EMA(0.999)]),
        one_weight(torch.bfloat16).append(torch.nn.Linear(1, 1).requires_grad_(False)),
    )
    model[0].weight.data += 1
    train(hooks, model, [-1])
    average = hooks.state_dict()["plugins"]["ema"]["average"]
    assert (list(average), average["0.weight"].item()) == (["0.weight"], pytest.approx(1.001))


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
