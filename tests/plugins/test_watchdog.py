import faulthandler
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import run_python
from tests.support.tracking import wait_until
from trainhooks import Hooks
from trainhooks.plugins.watchdog import Watchdog
from trainhooks.testing import check_plugin

pytestmark = pytest.mark.usefixtures("in_empty_folder")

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


def test_the_contract():
    check_plugin(Watchdog)


def test_a_run_that_is_busy_in_python_is_shown_by_the_thread_and_never_by_the_unsafe_timer(monkeypatch):
    timeouts = []
    monkeypatch.setattr(faulthandler, "dump_traceback_later", lambda seconds, file: timeouts.append(seconds))

    def stacks():
        return "".join(path.read_text() for path in Path("stacks").iterdir())

    with Hooks([Watchdog(0.002, directory="stacks")]).loop() as loop:
        for count in loop.iterations([1, 2]):
            while stacks().count("Timeout") < count:
                pass
    assert "in test_a_run_that_is_busy_in_python" in stacks()
    assert min(timeouts) >= 5
