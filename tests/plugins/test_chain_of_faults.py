"""One job on default settings goes through every kind of fault, and nobody runs a command."""

import contextlib
import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import readers
from tests.support.processes import run_python
from tests.support.tracking import API_KEY, delivery_of, is_running, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

JOB = """
import json, os, pathlib, sys, time
from trainhooks import Hooks

stop_at, offset, deadline = map(int, sys.argv[1:])
names = "comet", "tensorboard", "mlflow", "wandb"
hooks = Hooks(names, options=dict.fromkeys(names, {"deadline": deadline}), params={"lr": 0.1})
saved = pathlib.Path("saved.json")
if saved.exists():
    hooks.load_state_dict(json.loads(saved.read_text()))
with hooks.loop() as loop:
    if loop.run.resumed:  # the checkpoint came before this validation
        loop.log_metrics({"accuracy": loop.run.iteration}, stage="val")
    for number in loop.iterations(range(1, 1000)):
        loop.log_metrics({"loss": number + offset, "seconds": time.time() % 60})
        if number % 10 == 0:
            saved.write_text(json.dumps(hooks.state_dict()))
        if number % 5 == 0:
            loop.log_metrics({"accuracy": number + offset}, stage="val")
        if number == stop_at:
            print(flush=True)
            if input() == "fail":
                raise MemoryError
            break
"""

READ = """
import json, sys
import comet_ml, wandb

experiment = comet_ml.API().get_experiment_by_key(sys.argv[1])
run = wandb.Api().run(f"me/uncategorized/{sys.argv[1]}")
names = "train/loss", "val/accuracy", "train/seconds"
comet = [[(one["step"], one["value"]) for one in experiment.get_metrics(name)] for name in names]
rows = [run.history(keys=["iteration", name], pandas=False) for name in names]
print(json.dumps([comet, [[(row["iteration"], row[name]) for row in one] for name, one in zip(names, rows)]]))
"""
NAMES = "train/loss", "val/accuracy", "train/seconds"


@contextlib.contextmanager
def training(stop_at, *, offset=0, deadline=300):
    """Gives the process once it stands at `stop_at`."""
    command = [sys.executable, "-c", JOB, *map(str, (stop_at, offset, deadline))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def family_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def journals():
    return sorted(Path().glob("**/*.jsonl"), key=lambda path: path.name)


class Faults:
    def __init__(self, comet, wandb):
        self.servers = comet, wandb
        self.orphans = []

    def trainer_killed(self, stop_at):
        with training(stop_at) as process:
            helpers = family_of(process)
        wait_until(lambda: not any(map(is_running, helpers)), 300)

    def machine_lost(self, stop_at):
        with training(stop_at) as process:
            # In mid-delivery, and before the helpers could record it.
            wait_until(lambda: any(len(run.rows) > stop_at for run in self.servers[1].runs.values()), 300)
            process.send_signal(signal.SIGSTOP)
            kill(family_of(process))
        for journal in journals()[-4:]:
            delivery = delivery_of(journal)
            Path(f"{journal}.delivery").write_text(
                json.dumps({**delivery, "lines": min(delivery["lines"], 3)})
            )

    def machine_lost_at_once(self, stop_at):
        with training(stop_at) as process:
            process.send_signal(signal.SIGSTOP)
            kill(family_of(process))

    def outage(self, stop_at):
        for server in self.servers:
            server.outage = True
        with contextlib.closing(sqlite3.connect("mlflow.db", timeout=300)) as store:
            store.execute("BEGIN EXCLUSIVE")
            with training(stop_at, deadline=2) as process:
                process.communicate("fail\n")
        for server in self.servers:
            server.outage = False

    def instant_restart(self, stop_at):
        with training(stop_at) as process:
            self.orphans += family_of(process)


def curves_in_trackers(key):
    comet, wandb = json.loads(run_python("-c", READ, key).stdout)
    client = readers.mlflow_client()
    run = client.search_runs(["0"], order_by=["start_time DESC"])[0]
    mlflow = [[(one.step, one.value) for one in client.get_metric_history(run.info.run_id, n)] for n in NAMES]
    (folder,) = set(Path("tensorboard").iterdir()) - {Path("tensorboard/journals")}
    board = readers.tensorboard_run(folder)
    return {
        "comet": comet,
        "wandb": wandb,
        "mlflow": [sorted(curve) for curve in mlflow],
        "tensorboard": [[(one.step, one.value) for one in board.Scalars(name)] for name in NAMES],
    }


def assert_line(key, values):
    expected = list(enumerate(values, 1))
    for tracker, (loss, accuracy, seconds) in curves_in_trackers(key).items():
        assert list(map(tuple, loss)) == expected, tracker
        assert list(map(tuple, accuracy)) == expected[4::5], tracker
        assert [step for step, _ in seconds] == [step for step, _ in expected], tracker


def test_every_tracker_ends_with_the_surviving_line_and_the_last_status(server, wandb_server, monkeypatch):
    monkeypatch.setenv("COMET_API_KEY", API_KEY)
    monkeypatch.setenv("WANDB_API_KEY", readers.WANDB_KEY)
    seeded = random.Random(int(os.environ.get("CHAIN_SEED", 0)))
    faults = Faults(server, wandb_server)
    client = readers.mlflow_client()
    chain = ["trainer_killed", "machine_lost", "machine_lost_at_once", "outage", "instant_restart"]
    try:
        for tens, fault in enumerate(seeded.sample(chain, len(chain)), 1):
            getattr(faults, fault)(10 * tens + seeded.randrange(10))
        with training(67) as process:
            process.communicate("fail\n")
    finally:
        kill(faults.orphans)

    (job,) = server.runs
    assert list(wandb_server.runs) == [job]
    assert_line(job, range(1, 68))
    assert [run.info.status for run in client.search_runs(["0"])] == ["FAILED"]
    assert (server.runs[job].status, wandb_server.runs[job].exit_code) == ("crashed", 1)

    with training(69, offset=100) as process:
        process.communicate("\n")
    (fork,) = server.runs.keys() - {job}
    assert wandb_server.runs.keys() == {job, fork}
    assert_line(fork, [*range(1, 61), *range(161, 170)])
    assert [run.info.status for run in client.search_runs(["0"])] == ["FINISHED", "FAILED"]
    assert (server.runs[fork].status, wandb_server.runs[fork].exit_code) == ("finished", 0)
    assert server.runs[job].others["superseded_by"] == wandb_server.runs[job].summary["superseded_by"] == fork
    assert all(delivery_of(journal)["done"] for journal in journals())
