"""`monitor`, `log`, `progress` and `watchdog`."""

import io
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.processes import run_python
from tests.support.tracking import wait_until
from trainhooks import Hooks
from trainhooks.plugins.log import Log
from trainhooks.plugins.monitor import Monitor
from trainhooks.plugins.progress import Progress
from trainhooks.plugins.watchdog import Watchdog
from trainhooks.testing import Recorder, check_plugin


@pytest.mark.parametrize("plugin", [Monitor, Progress, lambda: Log(2), lambda: Watchdog(directory="stacks")])
def test_the_contract(plugin):
    check_plugin(plugin)
    assert list(Path().glob("stacks/*")) == []


def test_monitor_tells_waiting_from_training_and_leaves_evaluations_out(monkeypatch):
    clock, recorder = [0.0], Recorder()
    for module in ("plugins.monitor", "_runtime.plain"):
        monkeypatch.setattr(f"trainhooks.{module}.perf_counter", lambda: clock[0])

    class Slow(list):
        def __iter__(self):
            for batch in super().__iter__():
                clock[0] += 1
                yield batch

    batches = Slow([{"text": ["a"], "input_ids": torch.zeros(8, 100)}] * 2)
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
        "samples_per_second": 2,
        "tokens_per_second": 200,
        "data_wait_share": 0.25,
        "learning_rate": 0.5,
        "seconds_left": 40,
    }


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


HANGS = """
import ctypes, os, pathlib, sys
import torch, torch.distributed as dist
from trainhooks import Hooks

rank = int(sys.argv[1])
dist.init_process_group("gloo", pathlib.Path("meeting").absolute().as_uri(), world_size=2, rank=rank)
with Hooks(["watchdog"], options={"watchdog": {"seconds": 1, "directory": "stacks"}}).loop() as loop:
    for batch in loop.iterations(range(3)):
        if not os.fork():  # which must not end the watch
            os._exit(0)
        os.wait()
        if (rank, batch) == (1, 2):
            ctypes.PyDLL(None).pause()  # stuck in C, holding the interpreter's lock
        dist.all_reduce(torch.ones(1))  # stuck in a collective
"""


@pytest.mark.slow
def test_watchdog_shows_the_line_at_which_each_rank_hangs():
    def shows(rank, words):
        line = next(number for number, text in enumerate(HANGS.splitlines(), 1) if words in text)
        return any(
            f'"<string>", line {line} ' in path.read_text() for path in Path().glob(f"stacks/*-{rank}.txt")
        )

    ranks = [subprocess.Popen([sys.executable, "-c", HANGS, rank]) for rank in "01"]
    try:
        wait_until(lambda: shows(0, "in a collective") and shows(1, "stuck in C"))
    finally:
        for process in ranks:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_a_child_that_exits_under_the_watchdog_does_not_hang():
    script = """
import os, sys, trainhooks
with trainhooks.Hooks(["watchdog"]).loop():
    print(os.wait()[1]) if os.fork() else sys.exit()
"""
    assert run_python("-c", script).stdout == "0\n"
