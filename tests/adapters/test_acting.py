"""Plugins that act on training do, under every framework, what a loop written by hand does."""

import dataclasses
import signal
import time

import pytest
import torch
import torch.distributed as dist

from tests.support.acting import DECAY, TRAIN, Job, Net, Signal, by_hand, with_plugins
from tests.support.processes import call_forked, call_on_ranks
from trainhooks import ConfigError, Hooks, OtherRankError, hookimpl
from trainhooks.plugins.autosave import Autosave
from trainhooks.plugins.ema import EMA
from trainhooks.plugins.time_limit import TimeLimit
from trainhooks.testing import Recorder

pytestmark = pytest.mark.filterwarnings("ignore")

SCENARIOS = {
    "clipping": {"spike_in": 6},
    "even accumulation": {"accumulate": 2, "spike_in": 7},
    "uneven accumulation": {"accumulate": 3, "spike_in": 8},
    "a scaler": {"accumulate": 2, "scaled": True, "spike_in": 7, "overflow_in": 9},
    "a scaler and a fused optimizer": {"scaled": True, "fused": True, "spike_in": 7, "overflow_in": 9},
    "compiled": {"accumulate": 2, "compiled": True, "spike_in": 7},
}
# MONAI makes a scaler only on a GPU.
CASES = [
    pytest.param(framework, name, marks=[pytest.mark.slow] * (name == "compiled"))
    for framework in TRAIN
    for name in SCENARIOS
    if not (framework == "monai" and "scaler" in name)
]


def assert_as_by_hand(job, framework):
    found, recorder, net = with_plugins(job, framework)
    expected = by_hand(job, framework)
    assert expected["skipped"]
    if dist.is_initialized() and dist.get_rank():  # frameworks differ in when DDP overwrites these
        for state in (one[part] for one in (found, expected) for part in ("weights", "average")):
            del state["layers.1.running_mean"], state["layers.1.running_var"]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(net.evaluated[-1], expected["average"]["layers.0.weight"])
    return recorder


@pytest.mark.parametrize(("framework", "scenario"), CASES)
def test_norms_skips_and_average_are_those_of_a_loop_written_by_hand(framework, scenario, tmp_path):
    (run,) = assert_as_by_hand(Job(tmp_path, **SCENARIOS[scenario]), framework).runs
    assert run.total_iterations == run.iteration == 20


@pytest.mark.parametrize("framework", TRAIN)
def test_every_framework_gives_the_same_live_events(framework, tmp_path):
    recorder = Recorder(live=True)
    TRAIN[framework](Job(tmp_path, epochs=1, length=3, accumulate=2), Hooks([recorder]), Net())
    assert [line for line in recorder.trace() if "metrics" not in line and "params" not in line][2:-2] == [
        "e1 i1 batch train 1",
        "e1 i1 iteration_end",
        *("e1 i2 gradients 1", "e1 i2 update 1", "e1 i2 batch train 2", "e1 i2 iteration_end"),
        *("e1 i3 gradients 2", "e1 i3 update 2", "e1 i3 batch train 3", "e1 i3 iteration_end"),
        *("e1 i3 eval_start val", "e1 i3 batch val 1", "e1 i3 batch val 2", "e1 i3 eval_end val"),
    ]


@pytest.mark.parametrize("framework", TRAIN)
def test_steps_are_counted_with_no_listener_and_the_users_own_objects_are_shown(framework, tmp_path):
    recorder, net, waits = Recorder(), Net(), []

    class Looks:
        @hookimpl
        def on_data_wait(self, run, seconds):
            waits.append(seconds)
            assert getattr(run.model, "net", run.model) is net
            assert [type(optimizer) for optimizer in run.optimizers] == [torch.optim.AdamW]

    TRAIN[framework](Job(tmp_path, accumulate=3), Hooks([recorder, Looks()], strict=True), net)
    assert (recorder.runs[0].step, len(waits)) == (8, 8 if framework == "transformers" else 20)


def saved_in(recorder):
    return [
        (event.iteration, event.details["path"]) for event in recorder.events if event.name == "checkpoint"
    ]


class Later:
    def __init__(self, monkeypatch, iteration):
        self.monkeypatch, self.iteration = monkeypatch, iteration

    @hookimpl
    def on_iteration_end(self, iteration):
        if iteration == self.iteration:
            self.monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + 3600)


@pytest.mark.parametrize("framework", TRAIN)
@pytest.mark.parametrize(
    ("cause", "iteration", "saved_at"), [("timer", 4, 6), ("signal", 11, 13), ("timer", 9, 10)]
)
def test_autosave_gives_a_checkpoint_that_resumes_to_the_same_bits(
    framework, cause, iteration, saved_at, tmp_path, monkeypatch
):
    job = Job(tmp_path, accumulate=3, spike_in=8)
    trigger = Later(monkeypatch, iteration) if cause == "timer" else Signal("SIGUSR1", iteration)
    whole, recorder, _ = with_plugins(job, framework, trigger, Autosave(3000, signals="SIGUSR1"))
    ((found_at, path),) = saved_in(recorder)
    rest, _, _ = with_plugins(dataclasses.replace(job, resume=path), framework)
    assert found_at == saved_at
    assert rest["skipped"] == [step for step in whole["skipped"] if step > saved_at * 4 // 10]
    for name in ("weights", "average", "steps"):
        torch.testing.assert_close(rest[name], whole[name], rtol=0, atol=0)


@pytest.mark.parametrize("framework", TRAIN)
def test_one_signal_may_ask_for_a_checkpoint_and_a_stop(framework, tmp_path):
    plugins = [Signal("SIGUSR1", 4), TimeLimit(signals="SIGUSR1"), Autosave(signals="SIGUSR1")]
    _, recorder, _ = with_plugins(Job(tmp_path, accumulate=3), framework, *plugins)
    assert ([at for at, _ in saved_in(recorder)], recorder.runs[0].iteration) == ([6], 6)
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    job = Job(tmp_path, accumulate=3, spike_in=8)
    doomed = [Signal("SIGUSR1", 11), Autosave(signals="SIGUSR1"), Signal("SIGKILL", 17)]
    call_forked(with_plugins, job, "loop", *doomed, status=-signal.SIGKILL)
    rest, _, _ = with_plugins(dataclasses.replace(job, resume=tmp_path / "saved.pt"), "loop")
    whole, _, _ = with_plugins(job, "loop")
    for name in ("weights", "average"):
        torch.testing.assert_close(rest[name], whole[name], rtol=0, atol=0)


@pytest.mark.slow
def test_the_trainers_best_model_is_its_average(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    ema, net, copy = EMA(DECAY, warmup=False), Net(), Net()
    trainer = TRAIN["transformers"](Job(tmp_path), Hooks([ema]), net, save_strategy="epoch", **best)
    ema.copy_to(copy)
    expected = by_hand(Job(tmp_path, epochs=1), "transformers")
    assert trainer.state.best_model_checkpoint.endswith("-10")
    torch.testing.assert_close([net.state_dict(), copy.state_dict()], [expected["average"]] * 2)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    for rank, seen in enumerate(call_on_ranks(on_two_ranks, tmp_path)):
        assert seen == {
            "skipped for one rank": [2],
            "saved at": [5],
            "error": "LookupError" if rank else "OtherRankError",
        }


class OnRankOne:
    all_ranks = critical = True

    def __init__(self, deed):
        self.deed = deed

    @hookimpl
    def on_gradients(self, run, step):
        if (run.rank, step) == (1, 2):
            self.deed(run)

    @hookimpl
    def on_iteration_end(self, run, iteration):
        if (run.rank, iteration) == (1, 4):
            run.request_checkpoint()


def on_two_ranks(folder):
    for framework in ("loop", "ignite", "transformers", "lightning"):
        assert_as_by_hand(Job(folder, **SCENARIOS["uneven accumulation"]), framework)
    found, recorder, net = with_plugins(Job(folder), "loop", OnRankOne(lambda run: run.skip_update()))
    weights = [None, None]
    dist.all_gather_object(weights, list(net.parameters()))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    with pytest.raises((LookupError, OtherRankError)) as failure:
        with_plugins(Job(folder), "loop", OnRankOne(lambda run: [].pop()))
    sharded_gradients_have_the_norm_of_the_whole(Job(folder))
    return {
        "skipped for one rank": found["skipped"],
        "saved at": [at for at, _ in saved_in(recorder)],
        "error": "LookupError" if isinstance(failure.value, LookupError) else failure.typename,
    }


def sharded_gradients_have_the_norm_of_the_whole(job):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
    optimizer, recorder = job.optimizer(model), Recorder(all_ranks=True)
    with Hooks(["grad-norm", recorder], strict=True).loop(model=model, optimizers=[optimizer]) as loop:
        for number, batch in loop.iterations(enumerate(job.batches(), 1)):
            loss = job.train_on(model, optimizer, job.scaler(), batch, number, loop.gradients_ready)
            loop.log_metrics({"loss": loss, "spread": model.layers[2].bias})
    expected = by_hand(dataclasses.replace(job, epochs=1), "loop")["norms"]
    torch.testing.assert_close(recorder.series("grad_norm", "system"), expected, rtol=1e-4, atol=0)
    assert (len(recorder.series("loss")), recorder.series("spread")) == (10, [])
    with pytest.raises((ConfigError, OtherRankError), match="sharded"):
        Hooks(["ema"]).loop(model=model, optimizers=[optimizer]).start()
