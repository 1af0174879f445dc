"""`monitor`, `log` and `progress`."""

import io
import logging
import re
import sys

import pytest
import torch
import torch.distributed as dist

from tests.support.frameworks import DRIVERS, Job
from tests.support.processes import call_on_ranks
from trainhooks import Hooks
from trainhooks.plugins.log import Log
from trainhooks.plugins.monitor import Monitor
from trainhooks.plugins.progress import Progress
from trainhooks.testing import Recorder, check_plugin


@pytest.mark.parametrize("plugin", [Monitor, Progress, lambda: Log(2)])
def test_the_contract(plugin):
    check_plugin(plugin)


def test_monitor_tells_waiting_from_training_and_leaves_evaluations_out(monkeypatch):
    clock, recorder = [0.0], Recorder()
    for module in ("plugins.monitor", "_runtime.plain"):
        monkeypatch.setattr(f"trainhooks.{module}.perf_counter", lambda: clock[0])

    class Slow:
        def __len__(self):
            return 2

        def __iter__(self):
            for _ in range(2):
                clock[0] += 1
                yield {"text": ["a"], "input_ids": torch.zeros(8, 100)}

    batches = Slow()
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    with Hooks([Monitor(interval=99), recorder]).loop(optimizers=[optimizer]) as loop:
        for _ in loop.epochs(3):
            for batch in loop.iterations(batches):
                clock[0] += 3
                with loop.evaluation() as evaluation:
                    clock[0] += 6
                    evaluation.report_batch(batch)
    first = next(event.details["metrics"] for event in recorder.events if event.name == "metrics")
    assert {name: value for name, value in first.items() if name not in ("memory_mb", "gc_seconds")} == {
        "iterations_per_second": 0.25,
        "samples": 16,
        "tokens": 1_600,
        "samples_per_second": 2,
        "tokens_per_second": 200,
        "data_wait_share": 0.25,
        "learning_rate": 0.5,
        "seconds_left": 40,
    }


def padded(tokens):
    return {"input_ids": torch.ones(2, 50), "attention_mask": (torch.arange(100) < tokens).view(2, 50)}


def count_tokens(lengths, state=None, **options):
    """Two batches make an update. Returns the totals of tokens, and the state after each iteration."""
    recorder = Recorder()
    hooks = Hooks([Monitor(interval=0), recorder], strict=True, **options)
    if state:
        hooks.load_state_dict(state)
    weight = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    states = {}
    with hooks.loop(optimizers=[optimizer]) as loop:
        for _ in loop.iterations(list(map(padded, lengths))):
            iteration = loop.run.iteration + 1
            weight.sum().backward()
            if iteration % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
            states[iteration] = hooks.state_dict()
    return dict(recorder.series("tokens", "system")), states


@pytest.mark.parametrize("saved_at", [2, 3, 4])
def test_totals_leave_out_padding_and_go_on_from_the_update_at_which_a_checkpoint_stands(saved_at):
    totals, states = count_tokens([1, 2, 4, 8, 16, 32])
    assert list(totals.values()) == [1, 3, 7, 15, 31, 63]
    resumed, _ = count_tokens([1, 2, 4, 8, 16, 32], states[saved_at])
    assert resumed == {
        iteration: total for iteration, total in totals.items() if iteration > saved_at // 2 * 2
    }


@pytest.mark.slow
@pytest.mark.parametrize("framework", DRIVERS)
def test_samples_are_counted_across_a_resume_and_afresh_in_a_new_job(framework, tmp_path):
    recorder = Recorder()
    DRIVERS[framework](Hooks(["monitor", recorder], strict=True), Job(tmp_path, save=2)).train()
    assert recorder.series("samples", "system") == [(3, 3), (6, 6)]
    (saved,) = [
        one.details["path"] for one in recorder.events if (one.name, one.iteration) == ("checkpoint", 4)
    ]
    recorder = Recorder()
    hooks = Hooks(["monitor", recorder], strict=True)
    for checkpoint in (saved, None):
        DRIVERS[framework](hooks, Job(tmp_path)).train(checkpoint)
    assert recorder.series("samples", "system") == [(6, 6), (3, 3), (6, 6)]


def under_ddp(slow_in):
    """On a clock of its own, rank 1 loses 3 seconds in a step of 2. Returns the reports."""
    from trainhooks._runtime import plain
    from trainhooks.plugins import monitor

    clock = torch.zeros(1)
    monitor.perf_counter = plain.perf_counter = clock.item

    def spend(where):
        clock.add_(4 if (where, dist.get_rank()) == (slow_in, 1) else 1)

    def wait_for_all():
        dist.all_reduce(clock, dist.ReduceOp.MAX)

    def batches():
        for _ in range(6):
            spend("data")
            yield padded(10 + dist.get_rank())

    model = torch.nn.Sequential(torch.nn.Linear(50, 2), torch.nn.BatchNorm1d(2))
    model.register_forward_hook(lambda *_: spend("forward"))
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    recorder = Recorder()
    with Hooks([Monitor(interval=0), recorder], sync_every=4, strict=True).loop(model=ddp) as loop:
        for batch in loop.iterations(batches()):
            wait_for_all()  # DDP hands round the running statistics
            ddp(batch["input_ids"]).sum().backward()
            wait_for_all()  # and the gradients
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
    return [(one.iteration, dict(one.details["metrics"])) for one in recorder.events if one.name == "metrics"]


def collectives_with(plugins):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with Hooks(plugins, sync_every=1).loop() as loop:
        for _ in loop.epochs(1):
            with torch.profiler.profile(activities=activities) as profiler:
                list(loop.iterations([padded(100)] * 5))
    return sum(event.name.startswith("c10d::") for event in profiler.events())


def on_two_ranks():
    return {
        "reports": {slow_in: under_ddp(slow_in) for slow_in in ("data", "forward", None)},
        "collectives": [collectives_with([]), collectives_with([Monitor(interval=0)])],
        "state": count_tokens([1 + dist.get_rank()] * 6, sync_every=3)[1][4],
    }


@pytest.mark.slow
def test_monitor_adds_up_the_ranks_and_finds_the_slow_one_at_no_further_collective():
    found, _ = call_on_ranks(on_two_ranks)
    for slow_in, reports in found["reports"].items():
        seconds = 5 if slow_in else 2
        assert [iteration for iteration, _ in reports] == [4, 6]
        for iteration, metrics in reports:
            assert (metrics["tokens"], metrics["samples"]) == (21 * iteration, 4 * iteration)
            assert metrics["tokens_per_second"] == pytest.approx(21 / seconds)
            assert metrics["slowest_rank_lag"] == pytest.approx(3 / seconds if slow_in else 0)
            assert metrics["slowest_rank"] == 1 or not slow_in
    without, with_monitor = found["collectives"]
    assert with_monitor == without >= 5
    # Saved by rank 0 alone, one batch after an agreement, and resumed on one rank.
    assert count_tokens([1] * 6, found["state"])[0][5] == 3 * 3 + 2 + 1


def train(plugin):
    with Hooks([plugin]).loop() as loop:
        for _ in loop.epochs(2):
            for batch in loop.iterations([1, 2, 3]):
                loop.log_metrics({"loss": batch})
            loop.log_metrics({"accuracy": 0.5}, "val")


def test_log_writes_every_nth_iteration(caplog):
    caplog.set_level(logging.INFO, "trainhooks")
    train(Log(every=4))
    assert [line for line in caplog.messages if line.startswith("training")] == [
        "training epoch=2 iteration=4 of=6 train/loss=1"
    ]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_draws_only_on_a_terminal(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    train(Progress())
    last = screen.getvalue().rpartition("\r")[2]
    assert re.fullmatch(r"epoch 2: 100%.* 6/6 .*loss=3, val/accuracy=0.5\]\s*" if is_terminal else "", last)
