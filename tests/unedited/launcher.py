"""Like torchrun, but its ranks have the frameworks loaded: `launcher.py RANKS SCRIPT ARGUMENT...`."""

import contextlib
import os
import sys

from tests.support.processes import Forked, rank_variables

ranks = int(sys.argv[1])
with contextlib.ExitStack() as stack:
    processes = [
        stack.enter_context(Forked(*sys.argv[2:], env={**os.environ, **variables}))
        for variables in (rank_variables(ranks) if ranks > 1 else [{}])
    ]
    results = [process.wait() for process in processes]
for done in results:
    print(done.stdout, end="")
    print(done.stderr, end="", file=sys.stderr)
sys.exit(max(128 - done.returncode if done.returncode < 0 else done.returncode for done in results))
