"""What the README's first screen promises."""

import contextlib
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.processes import TIMEOUT, run_forked
from trainhooks import read_history

EXAMPLE = Path(__file__).parents[2] / "examples/unedited.py"
NOTES_ITS_ID = f"""
import os, pathlib, runpy
pathlib.Path("pid").write_text(str(os.getpid()))
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


def kill_after_two_checkpoints():
    deadline = time.monotonic() + TIMEOUT
    while len(list(Path("saved").glob("fit-1/*/contents.json"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    with contextlib.suppress(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), signal.SIGKILL)


@pytest.mark.slow
def test_the_unedited_script_survives_a_kill_with_the_same_weights_and_one_curve(run):
    Path("train.py").write_text(NOTES_ITS_ID)
    options = "-p journal -p autosave -o autosave.seconds=0.3 --checkpoints saved"
    command = [sys.executable, Path(__file__).with_name("launcher.py"), 1, "train.py"]
    with ThreadPoolExecutor() as thread:
        thread.submit(kill_after_two_checkpoints)
        killed = run(options, *command, forks=True, status=128 + signal.SIGKILL)
    resumed = run(options, *command, forks=True)
    assert "sum of all weights" not in killed.stdout
    assert resumed.stdout.splitlines()[-1] == run_forked(EXAMPLE).stdout.splitlines()[-1]
    (job,) = read_history("journals")
    assert [iteration for iteration, _ in job.series("loss")] == list(range(1, 2001))
