"""The Slurm recipe's job scripts, with stand-ins for `srun` and `scontrol`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.project.test_docs import ROOT
from tests.support.processes import TIMEOUT, fork_server_options
from trainhooks import read_history

pytestmark = pytest.mark.slow

# Runs a script, and has what TROUBLE names happen at its 13th update.
TROUBLED = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)
if name := os.environ["TROUBLE"]:
    number = signal.Signals[name]
    register_optimizer_step_post_hook(lambda *_: next(steps) == 13 and signal.raise_signal(number))
sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
STAND_INS = {
    "srun": 'exec "$@"',
    "scontrol": 'echo "$@"',
    "trainhooks": f'exec {sys.executable} -m trainhooks.cli "$@"',
    "python": f'exec {sys.executable} {ROOT}/tests/unedited/launcher.py 1 troubled.py "$@"',
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/slurm", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("points.csv").write_text("x,y\n" + "".join(f"{n / 160},{n / 80 + 1}\n" for n in range(160)))
    Path("troubled.py").write_text(TROUBLED)
    for name, script in STAND_INS.items():
        Path(name).write_text(f"#!/bin/sh\n{script}")
        Path(name).chmod(0o755)

    def start(job, trouble="", command=("job.sbatch",)):
        options = fork_server_options()
        options["env"] |= {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "SLURM_JOB_ID": job,
            "TROUBLE": trouble,
        }
        done = subprocess.run(
            ["bash", *command], stdout=subprocess.PIPE, text=True, timeout=TIMEOUT, **options
        )
        return done.returncode, done.stdout

    return start


def test_a_job_that_is_warned_and_then_killed_ends_like_one_that_is_left_alone(start):
    assert [start("1", "SIGUSR1"), start("1", "SIGKILL"), start("1")] == [
        (0, "requeue 1\n"),
        (137, ""),
        (0, ""),
    ]
    assert start("2") == (0, "")
    (troubled,), (calm,) = (read_history(f"runs/{job}/journals") for job in "12")
    assert len(calm.series("loss")) == 50
    assert troubled.series("loss") == calm.series("loss")
    weights = [torch.load(f"runs/{job}/checkpoint.pt")["model"] for job in "12"]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("plugin", "output"), [("TimeLimit(1e-9)", "requeue 1\n"), ("Act('iteration_end', 3)", "")]
)
def test_it_is_requeued_after_a_time_limit_but_not_after_an_early_stop(plugin, output, start):
    script = Path("train.py").read_text().replace("Autosave(seconds=900)", plugin)
    Path("train.py").write_text(f"from tests.support.plugins import Act\n{script}")
    assert start("1") == (0, output)
    (job,) = read_history("runs/1/journals")
    assert len(job.series("loss")) <= 3


def test_a_script_that_is_not_edited_is_requeued_and_goes_on(start):
    command = ["unedited.sbatch", ROOT / "tests/unedited/scripts/with_lightning.py"]
    endings = [start("1", trouble, command) for trouble in ("SIGUSR1", "")]
    assert [(code, text.splitlines()[-1]) for code, text in endings] == [(0, "requeue 1"), (0, "batches 6")]
    (job,) = read_history("journals")
    assert [iteration for iteration, _ in job.series("loss")] == list(range(1, 33))
