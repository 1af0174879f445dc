"""A forked process behaves as a new interpreter does, in the ways that the other tests rely on."""

import os
import signal

import pytest

from tests.support.processes import Forked, call_forked, call_on_ranks, run_forked, run_python

pytestmark = pytest.mark.slow

SCRIPT = """
import atexit, os, sys
atexit.register(print, "at exit")
print(__name__, __file__, sys.argv[1:], sys.path[0], os.getcwd(), os.environ["COLOR"])
print("trainhooks" in sys.modules)
sys.exit("gave up")
"""


def test_a_script_runs_as_in_a_new_interpreter(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    options = {"cwd": tmp_path, "env": {**os.environ, "COLOR": "red"}, "status": 1}
    forked, fresh = (run("script.py", "--flag", **options) for run in (run_forked, run_python))
    assert (forked.stdout, forked.stderr) == (fresh.stdout, fresh.stderr)


def test_processes_do_not_share_their_random_numbers():
    script = "import numpy, random, torch; print(random.random(), numpy.random.rand(), torch.rand(1).item())"
    first, second = (run_forked("-c", script).stdout.split() for _ in range(2))
    assert len({*first, *second}) == 6


def test_a_process_can_be_signalled():
    with Forked("-c", "import time; print('ready', flush=True); time.sleep(200)") as process:
        process.wait_for("ready")
        process.send_signal(signal.SIGTERM)
        assert process.wait().returncode == -signal.SIGTERM
    assert call_forked(lambda: signal.raise_signal(signal.SIGKILL), status=-signal.SIGKILL) is None


def add_up_ranks(fail_on=None):
    import torch

    total = torch.tensor(torch.distributed.get_rank() + 1)
    assert total != fail_on, "one rank failed"
    torch.distributed.all_reduce(total)
    return total.item()


def test_ranks_share_a_group_and_one_that_fails_is_reported():
    assert call_on_ranks(add_up_ranks, ranks=3) == [6, 6, 6]
    with pytest.raises(AssertionError, match="exit 1"):
        call_on_ranks(add_up_ranks, 2)
