import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import TIMEOUT, checked, fork_server_options

HERE = Path(__file__).parent
# Scripts signal the command as a scheduler would, by its process id.
COMMAND = "import os, trainhooks.cli as cli; os.environ['SUPERVISOR'] = str(os.getpid()); cli.main()"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`trainhooks run`, in an empty folder. Its first argument is split at spaces, and comes before `--`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{HERE / 'toy'}")

    def run(options, *command, status=0, forks=False, **more):
        arguments = [sys.executable, "-c", COMMAND, "run", *options.split(), "--", *map(str, command)]
        more |= fork_server_options() if forks else {}
        return checked(
            subprocess.run(arguments, capture_output=True, text=True, timeout=TIMEOUT, **more), status
        )

    return run


@pytest.fixture
def run_script(run):
    """The same for one of `scripts/`, forked from a process that has the frameworks loaded."""

    def run_script(options, script, *arguments, ranks=1, **more):
        launcher = [sys.executable, HERE / "launcher.py", ranks]
        return run(options, *launcher, HERE / "scripts" / script, *arguments, forks=True, **more)

    return run_script
