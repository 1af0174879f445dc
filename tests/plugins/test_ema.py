"""Which weights `ema` shows, saves and leaves in the model. Each update here adds 8 to one weight."""

import math
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune

from trainhooks import ConfigError, Hooks, StateError
from trainhooks.plugins.ema import EMA
from trainhooks.plugins.spike_guard import SpikeGuard
from trainhooks.testing import check_plugin


def one_weight(value=0.0, dtype=torch.float32):
    model = torch.nn.Linear(1, 1, bias=False, dtype=dtype)
    model.weight.data.fill_(value)
    return model


def halving(**options):
    return Hooks([EMA(0.5, warmup=False, **options)])


def train(hooks, model, steps, after=lambda loop: None, gradient=-8):
    """Returns the first trained weight, as it is before the run ends."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with hooks.loop(model=model, optimizers=[optimizer]) as loop:
        for _ in loop.iterations(range(steps)):
            for weight in model.parameters():
                weight.grad = torch.full_like(weight, gradient) if weight.requires_grad else None
            optimizer.step()
        after(loop)
        return next(model.parameters()).flatten()[0].item()


def evaluated(hooks, model):
    with hooks.loop("test", model=model) as loop, loop.evaluation("test"):
        return model.weight.item()


def test_the_contract():
    check_plugin(EMA)


@pytest.mark.parametrize("options", [{"decay": 2}, {"every": 0}, {"start": -1}, {"warmup": 10}])
def test_bad_options_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        EMA(**options)


def test_the_default_warms_up():
    model = one_weight()
    train(Hooks(["ema"]), model, 2)
    assert model.weight.item() == pytest.approx(3 / 12 * (9 / 11 * 8) + 9 / 12 * 16)


@pytest.mark.parametrize(
    ("options", "steps", "average"),
    [({"every": 2}, 5, 20), ({"start": 3}, 2, 16), ({"start": 3}, 4, 28), ({"start": 3, "every": 2}, 6, 38)],
)
def test_every_and_start(options, steps, average):
    model = one_weight()
    train(halving(**options), model, steps)
    assert model.weight.item() == average


def test_what_is_saved_inside_an_evaluation_is_the_average():
    hooks = halving()
    model = one_weight()
    saved = []

    def evaluate(loop):
        with torch.inference_mode(), loop.evaluation("val"), loop.evaluation("inner"):
            saved.extend([model.state_dict()["weight"].item(), hooks.state_dict()["plugins"]["ema"]])

    assert train(hooks, model, 2, evaluate) == 16
    assert saved == [10, {"version": 2, "average": {"weight": 10}, "trained": {"weight": 16}, "updates": 2}]


@pytest.mark.parametrize(
    ("found", "seen", "trained", "average"), [(10, 10, 24, 17), (16, 10, 24, 17), (100, 100, 108, 104)]
)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_both_sets_of_weights_are_recognised_and_any_others_are_the_users(
    found, seen, trained, average, is_loaded
):
    hooks = halving()
    train(hooks, one_weight(), 2)
    if is_loaded:
        state = hooks.state_dict()
        hooks = halving()
        hooks.load_state_dict(state)
    model = one_weight(found)
    assert evaluated(hooks, model) == seen
    assert model.weight.item() == found
    assert train(hooks, model, 1) == trained
    assert model.weight.item() == average


def test_weights_that_are_loaded_during_a_fit_are_left_alone():
    hooks = halving()
    model = one_weight()

    def load_and_evaluate(loop):
        with loop.evaluation():
            assert model.weight.item() == 10
        model.load_state_dict(one_weight(100).state_dict())
        with loop.evaluation("test"):
            assert model.weight.item() == 100

    train(hooks, model, 2, load_and_evaluate)
    assert model.weight.item() == evaluated(hooks, model) == 100


def test_the_average_of_another_model_is_refused():
    hooks = halving()
    with pytest.raises(StateError, match="no average yet"):
        hooks.plugin("ema").copy_to(one_weight())
    train(hooks, one_weight(), 1)
    with pytest.raises(StateError, match="another model"):
        hooks.plugin("ema").copy_to(torch.nn.Linear(2, 1))


def test_the_average_of_half_precision_weights_moves_and_frozen_weights_are_left_out():
    hooks = Hooks([EMA(warmup=False)])
    model = torch.nn.Sequential(one_weight(1, torch.bfloat16), one_weight().requires_grad_(False))
    train(hooks, model, 1, gradient=-1)
    assert hooks.state_dict()["plugins"]["ema"]["average"] == {"0.weight": pytest.approx(1.001)}
    assert train(hooks, model, 1, gradient=-1) == 3


def test_an_infinite_weight_stays_infinite():
    model = one_weight(-math.inf)
    train(halving(), model, 2)
    assert model.weight.item() == -math.inf


def test_pruning_that_is_made_permanent_keeps_its_zeros_in_the_average():
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data.zero_()

    def prune_for_good(loop):
        prune.custom_from_mask(model, "weight", torch.tensor([[1, 0]]))
        with loop.evaluation():
            seen.append(model.weight_orig.tolist())
        prune.remove(model, "weight")

    seen = []
    train(halving(), model, 2, prune_for_good)
    assert (seen, model.weight.tolist()) == ([[[10, 10]]], [[10, 0]])


def test_a_state_of_version_1_opens_whole_and_has_no_warmup_left():
    """Release 0.1.0 wrote this after three of the six steps, and gave `final average` after all."""
    saved = torch.load(Path(__file__).with_name("ema-version-1.pt"), weights_only=True)
    hooks = Hooks([EMA(0.9), SpikeGuard(window=4)])
    hooks.load_state_dict(saved["hooks"])
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    hooks.plugin("ema").copy_to(model)
    torch.testing.assert_close(
        model.state_dict(), saved["hooks"]["plugins"]["ema"]["average"], rtol=0, atol=0
    )
    assert hooks.state_dict()["plugins"]["spike-guard"] == saved["hooks"]["plugins"]["spike-guard"]
    model.load_state_dict(saved["model"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with hooks.loop(model=model, optimizers=[optimizer]) as loop:
        for number in loop.iterations(range(1, 7)):
            optimizer.zero_grad()
            (model(torch.arange(6.0).reshape(3, 2) * number) - 1).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), saved["final average"])


def test_a_loop_that_validates_without_an_evaluation_ships_the_weights_that_it_scored(caplog):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Hooks(["ema"]).loop(model=model, optimizers=[optimizer]) as loop:
        for _ in loop.epochs(2):
            for batch in loop.iterations(torch.ones(3, 1)):
                model(batch).backward()
                optimizer.step()
            scored = model.weight.item()
            loop.log_metrics({"weight": scored}, stage="val")
    assert model.weight.item() == scored
    assert caplog.text.count("loop.evaluation") == 1
