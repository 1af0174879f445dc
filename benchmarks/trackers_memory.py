"""Memory over a million steps of 10 scalars: the training process, Comet's helper, and a replay."""

import logging
import os
import tempfile
import threading
import time

import psutil

from benchmarks import harness
from tests.support.comet_standin import CometStandIn
from trainhooks import Hooks, hookimpl, replay
from trainhooks.plugins.comet import Comet

STEPS = 1_000_000
NAMES = [f"metric_{index}" for index in range(10)]


class Gauge:
    """This process's memory at every tenth of the run."""

    def __init__(self):
        self.samples = []

    @hookimpl
    def on_iteration_end(self, iteration):
        if not iteration % (STEPS // 10):
            self.samples.append(harness.megabytes(psutil.Process()))


def watch(helper, samples):
    try:
        while size := harness.megabytes(helper):
            samples.append(size)
            time.sleep(0.2)
    except psutil.NoSuchProcess:
        pass


def main():
    logging.getLogger("trainhooks").setLevel(logging.ERROR)
    live, replayed, in_helper = Gauge(), Gauge(), []
    with CometStandIn() as server, tempfile.TemporaryDirectory() as folder:
        os.environ["COMET_URL_OVERRIDE"] = server.url
        # The loop does no work here, so it outruns the helper.
        comet = Comet(api_key="NotARealKey0123456789abcd", save_dir=folder, deadline=240)
        with Hooks([comet, live]).loop() as loop:
            (helper,) = [p for p in psutil.Process().children() if "trainhooks._relay.worker" in p.cmdline()]
            watcher = threading.Thread(target=watch, args=(helper, in_helper))
            watcher.start()
            for step in loop.iterations(range(1, STEPS + 1)):
                loop.log_metrics({name: 1 / (step + index) for index, name in enumerate(NAMES)})
        watcher.join()
        assert server.runs[comet.version].series("train/metric_0")[-1] == (STEPS, 1 / STEPS)
        seconds = harness.seconds(lambda: replay(comet.path, [replayed]))
        size = comet.path.stat().st_size
    assert len(replayed.samples) == 10
    rows = [
        [name, samples[len(samples) // 10 - 1], max(samples)]
        for name, samples in (("training", live.samples), ("helper", in_helper), ("replay", replayed.samples))
    ]
    harness.table(
        f"Memory over {STEPS:,} steps with `comet` online", ["", "after a tenth, MB", "peak, MB"], rows
    )
    for name, early, peak in rows:
        harness.target(f"{name}: peak memory, to that after a tenth", peak / early, at_most=1.1)
    print(f"- the journal takes {size / STEPS:.0f} bytes a step")
    print(f"- it replays at {STEPS / seconds:,.0f} steps a second")


if __name__ == "__main__":
    main()
