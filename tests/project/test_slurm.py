"""The Slurm recipe's job script, with stand-ins for `srun` and `scontrol`."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.project.test_docs import ROOT
from trainhooks import read_history

SRUN = f"""#!{sys.executable}
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)
if name := os.environ["SIGNAL"]:
    number = signal.Signals[name]
    register_optimizer_step_post_hook(lambda *_: next(steps) == 13 and signal.raise_signal(number))
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0])
"""


@pytest.mark.slow
def test_a_job_that_is_warned_and_then_killed_ends_like_one_that_is_left_alone(tmp_path):
    shutil.copytree(ROOT / "examples/slurm", tmp_path, dirs_exist_ok=True)
    (tmp_path / "points.csv").write_text("x,y\n" + "".join(f"{n / 160},{n / 80 + 1}\n" for n in range(160)))
    for name, script in {"srun": SRUN, "scontrol": '#!/bin/sh\necho "$@"'}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)

    def start(job, signal=""):
        variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": job, "SIGNAL": signal}
        done = subprocess.run(
            ["bash", "job.sbatch"],
            cwd=tmp_path,
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            text=True,
        )
        return done.returncode, done.stdout

    assert [start("1", "SIGUSR1"), start("1", "SIGKILL"), start("1")] == [
        (0, "requeue 1\n"),
        (137, ""),
        (0, ""),
    ]
    assert start("2") == (0, "")
    (troubled,), (calm,) = (read_history(tmp_path / f"runs/{job}/journals") for job in "12")
    assert len(calm.series("loss")) == 50
    assert troubled.series("loss") == calm.series("loss")
    weights = [torch.load(tmp_path / f"runs/{job}/checkpoint.pt")["model"] for job in "12"]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
