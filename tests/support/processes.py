"""Starts Python in a new process."""

import subprocess
import sys


def run_python(*arguments, python=sys.executable, status=0, timeout=240, **options):
    done = subprocess.run(
        [str(python), *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == status, f"{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
    return done
