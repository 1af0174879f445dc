"""Reading long and wide journals, against the first release's `replay`, and what more trackers cost the loop.

The first release comes from git, and reads a journal that it wrote itself. A number as the argument divides
the journals' lengths.
"""

import contextlib
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from trainhooks import Hooks
from trainhooks.plugins.comet import Comet

FIRST_RELEASE = "db111a6"
ROUNDS, STEPS, STEP_SECONDS = 3, 1_500, 1.3e-3

WRITE = """
import random, sys, trainhooks
folder, iterations, width = sys.argv[1], *map(int, sys.argv[2:])
names = [f"metric_{index}" for index in range(width)]
with trainhooks.Hooks([trainhooks.JournalWriter(folder)]).loop() as loop:
    for _ in loop.iterations(range(iterations)):
        loop.log_metrics({name: random.random() for name in names})
"""
REPLAY = """
import glob, sys, trainhooks
class Idle:
    @trainhooks.hookimpl
    def on_metrics(self): pass
assert trainhooks.replay(glob.glob(sys.argv[1] + "/*")[0], [Idle()])["Idle"].calls == int(sys.argv[2])
"""
HISTORY = """
import sys, trainhooks
assert len(trainhooks.read_history(sys.argv[1])[0].series("metric_0")) == int(sys.argv[2])
"""


def python(*arguments, cwd=None):
    """A new process's CPU seconds and its peak memory in MB. It imports from `cwd` first."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


def reading(folder, divisor):
    release, long, length = folder / "release", folder / "long", 1_000_000 // divisor
    (release / "trainhooks").mkdir(parents=True)
    archive = subprocess.check_output(
        ["git", "archive", f"{FIRST_RELEASE}:hooks"], cwd=Path(__file__).parents[1]
    )
    subprocess.run(["tar", "x"], input=archive, cwd=release / "trainhooks", check=True)
    python("-c", WRITE, "long", length, 10, cwd=release)
    python("-c", WRITE, long, length, 10)
    with next((release / "long").iterdir()).open("rb") as file:
        assert b'"version":1,' in file.readline()
    peer, without_orjson = (
        "`replay` in the first release",
        "import sys; sys.modules['orjson'] = None" + HISTORY,
    )
    times = harness.interleave(
        {
            peer: lambda: python("-c", REPLAY, "long", length, cwd=release)[0],
            "`show`": lambda: python("-m", "trainhooks.cli", "show", long)[0],
            "`read_history`": lambda: python("-c", HISTORY, long, length)[0],
            "`read_history` without orjson": lambda: python("-c", without_orjson, long, length)[0],
        },
        ROUNDS,
    )
    rows = [[name, seconds, seconds / times[peer]] for name, seconds in times.items()]
    harness.table(f"{length:,} iterations of 10 metrics", ["", "CPU, s", "ratio"], rows)
    for name in ("`show`", "`read_history`"):
        harness.target(f"{name}, to {peer}", times[name] / times[peer], at_most=0.25)

    python("-c", WRITE, folder / "wide", 1_000 // divisor, 10_000)
    seconds, megabytes = python("-m", "trainhooks.cli", "show", folder / "wide")
    harness.target(f"MB of `show` on 10,000 metrics, in {seconds:.1f} s", megabytes, at_most=200)


def logging_calls(*plugin_lists):
    """For each list, the median µs that logging 10 scalars takes after a step that keeps the core busy.

    The lists take turns step by step, so that all meet the same noise, and that of the same helpers.
    """
    clock = time.perf_counter
    with contextlib.ExitStack() as stack:
        calls = {stack.enter_context(Hooks(plugins).loop()): [] for plugins in plugin_lists}
        for loop in calls:
            loop.start_epoch()
        for step in range(1, STEPS + 1):
            for loop, seconds in calls.items():
                until = clock() + STEP_SECONDS
                while clock() < until:
                    pass
                metrics = {f"metric_{index}": index + 1 / step for index in range(10)}
                start = clock()
                loop.log_metrics(metrics, scope="batch")
                loop.end_iteration()
                seconds.append(clock() - start)
    return [statistics.median(seconds) * 1e6 for seconds in calls.values()]


def writing():
    logging.getLogger("trainhooks").setLevel(logging.ERROR)
    four = ["tensorboard", "mlflow", Comet(save_dir="runs"), "journal"]
    rounds = [logging_calls(["tensorboard"], four) for _ in range(ROUNDS)]
    harness.table("Logging 10 scalars, µs", ["one tracker", "three and `journal`"], rounds)
    ratio = statistics.median(four / one for one, four in rounds)
    harness.target("three trackers and `journal`, to one", ratio, at_most=1.3)


def main(divisor=1):
    with tempfile.TemporaryDirectory() as folder:
        reading(Path(folder), int(divisor))
        os.chdir(folder)
        writing()


if __name__ == "__main__":
    main(*sys.argv[1:])
