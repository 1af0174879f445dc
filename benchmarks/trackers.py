"""What logging 10 scalars costs a 1.3 ms torch step, beside the trackers' SDKs and Lightning's loggers.

Each measurement runs in a forked process of its own, since importing the SDK changes a process. It is
compared with unlogged steps just before and after it, since a shared machine's speed drifts within seconds.
"""

import contextlib
import csv
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
import zipfile
from pathlib import Path

import psutil
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from benchmarks import harness
from tests.support.comet_standin import CometStandIn
from tests.support.readers import sync_wandb
from tests.support.wandb_standin import WandBStandIn
from trainhooks import Hooks, hookimpl
from trainhooks.plugins.comet import Comet
from trainhooks.plugins.comet._sdk import start_experiment
from trainhooks.plugins.tensorboard import TensorBoard
from trainhooks.plugins.wandb import WandB
from trainhooks.plugins.wandb._sender import _QUIET

STEPS, UNLOGGED_STEPS, ROUNDS, STEP_SECONDS = 2_500, 500, 5, 1.3e-3
NAMES = [f"metric_{index}" for index in range(10)]
POINTS = STEPS * len(NAMES)
API_KEY = "NotARealKey0123456789abcd"


def make_step(width):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs, labels = torch.randn(128, 64), torch.randint(10, (128,))

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def calibrate():
    """The width at which a step takes `STEP_SECONDS` on this machine."""
    width = 512
    for _ in range(6):
        step = make_step(width)
        width = max(
            int(width * STEP_SECONDS / statistics.median(harness.seconds(step) for _ in range(150))), 8
        )
    return width


@contextlib.contextmanager
def nothing():
    yield lambda metrics, iteration: None


@contextlib.contextmanager
def bare_writes():
    """The least that a journal can cost: two lines of its usual lengths, each handed to the system."""
    with open("lines", "wb", buffering=0) as file:
        yield lambda metrics, iteration: file.write(b"m" * 420) + file.write(b"i" * 78)


class Idle:
    """Hears what the journal hears, to show how much of its call is the way there."""

    @hookimpl
    def on_metrics(self, run, metrics, stage, scope, iteration, epoch):
        pass

    @hookimpl
    def on_iteration_end(self, run, iteration, epoch):
        pass


@contextlib.contextmanager
def ours(plugin):
    with Hooks([plugin]).loop() as loop:
        loop.start_epoch()

        def log(metrics, iteration):
            loop.log_metrics(metrics, scope="batch")
            loop.end_iteration()

        yield log


@contextlib.contextmanager
def sdk_inline():
    experiment = start_experiment({}, api_key=API_KEY)  # with all of its automatic logging off
    logging.disable(logging.INFO)
    yield lambda metrics, iteration: experiment.log_metrics(metrics, step=iteration, epoch=1)
    experiment.end()


@contextlib.contextmanager
def wandb_inline():
    os.environ.update(_QUIET)
    import wandb

    with wandb.init(mode="offline"):
        yield lambda metrics, iteration: wandb.log(metrics, step=iteration)
    wandb.teardown()


@contextlib.contextmanager
def lightning(logger):
    logger.experiment  # noqa: B018 (opens its files before the clock starts)
    yield logger.log_metrics
    logger.finalize("success")


def on_server(server, folder):
    return sum(point.name.endswith(tuple(NAMES)) for run in server.runs.values() for point in run.metrics)


def in_journal(server, folder):
    return sum(path.read_bytes().count(b'"metric_') for path in folder.rglob("*.jsonl"))


def in_archive(server, folder):
    with zipfile.ZipFile(next(folder.rglob("*.zip"))) as archive:
        return archive.read("messages.json").count(b"/metric_")


def in_events(server, folder):
    return sum(path.read_bytes().count(b"metric_") for path in folder.rglob("events.out.*"))


def after_sync(server, folder):
    with WandBStandIn() as stand_in, contextlib.chdir(folder):
        sync_wandb(WANDB_BASE_URL=stand_in.url)
    return sum("metric_" in name for run in stand_in.runs.values() for row in run.rows for name in row)


def in_csv(server, folder):
    with next(folder.rglob("metrics.csv")).open() as file:
        return sum(bool(row[name]) for row in csv.DictReader(file) for name in NAMES)


BASE, IDLE, JOURNAL, INLINE = "no logging", "a plugin that does nothing", "`journal`", "Comet SDK inline"
WRITES = "two bare writes to a file"
WANDB, WANDB_INLINE = "`wandb` offline", "`wandb.log` offline"
THINNED, WHOLE = "`comet` online, thinned to the rate limit", "`comet` online, `rate_limit=0`"
CONTENDERS = {
    BASE: (nothing, lambda server, folder: 0),
    IDLE: (lambda: ours(Idle()), lambda server, folder: 0),
    WRITES: (bare_writes, lambda server, folder: 0),
    JOURNAL: (lambda: ours("journal"), in_journal),
    THINNED: (lambda: ours(Comet(api_key=API_KEY)), on_server),
    WHOLE: (lambda: ours(Comet(api_key=API_KEY, rate_limit=0)), on_server),
    "`comet` offline": (lambda: ours(Comet(save_dir="runs")), in_archive),
    INLINE: (sdk_inline, on_server),
    WANDB: (lambda: ours(WandB(mode="offline")), after_sync),
    WANDB_INLINE: (wandb_inline, after_sync),
    "`tensorboard`": (lambda: ours(TensorBoard()), in_events),
    "Lightning's TensorBoardLogger": (
        lambda: lightning(TensorBoardLogger(".", default_hp_metric=False)),
        in_events,
    ),
    "Lightning's CSVLogger": (lambda: lightning(CSVLogger(".")), in_csv),
}


def helper_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def train(tracker, width, folder, results):
    os.chdir(folder)
    logging.getLogger("trainhooks").setLevel(logging.ERROR)
    step, clock = make_step(width), time.perf_counter
    for _ in range(100):
        step()
    unlogged = [harness.seconds(step) for _ in range(UNLOGGED_STEPS)]
    steps, logging_seconds, opening = [], 0.0, clock()
    with tracker() as log:
        opened, helper_at_start = clock(), helper_seconds()
        off_core_at_start = clock() - time.thread_time()
        for iteration in range(1, STEPS + 1):
            start = clock()
            loss = step()
            metrics = {name: loss + index for index, name in enumerate(NAMES)}
            computed = clock()
            log(metrics, iteration)
            end = clock()
            steps.append(end - start)
            logging_seconds += end - computed
        off_core = clock() - time.thread_time() - off_core_at_start
        helper = helper_seconds() - helper_at_start
    drained = clock()
    unlogged += [harness.seconds(step) for _ in range(UNLOGGED_STEPS)]
    results.send(
        {
            "step": statistics.fmean(steps) * 1e6,
            "slowdown": statistics.fmean(steps) / statistics.fmean(unlogged),
            "helper": helper / STEPS * 1e6,
            "p99": statistics.quantiles(steps, n=100)[-1] * 1e6,
            "call": logging_seconds / STEPS * 1e6,
            "off core": off_core / STEPS * 1e6,
            "start": opened - opening,
            "drain": drained - end,
        }
    )


def measure(name, width):
    tracker, count = CONTENDERS[name]
    forking = multiprocessing.get_context("fork")
    with CometStandIn() as server, tempfile.TemporaryDirectory() as folder:
        os.environ["COMET_URL_OVERRIDE"] = server.url
        ours_end, theirs = forking.Pipe()
        process = forking.Process(target=train, args=(tracker, width, folder, theirs))
        process.start()
        theirs.close()
        figures = ours_end.recv()
        process.join()
        figures["points"] = count(server, Path(folder))
    assert name in (BASE, IDLE, WRITES, THINNED) or figures["points"] == POINTS, (name, figures["points"])
    return figures


def main():
    torch.set_num_threads(1)
    width = calibrate()
    rounds = [{name: measure(name, width) for name in CONTENDERS} for _ in range(ROUNDS)]

    def median(name, figure):
        return statistics.median(figures[name][figure] for figures in rounds)

    def ratio(name, figure, other):
        return statistics.median(figures[name][figure] / figures[other][figure] for figures in rounds)

    harness.table(
        f"A torch step that logs 10 scalars ({STEPS:,} steps, {POINTS:,} points, median of {ROUNDS} rounds)",
        [
            "",
            "step, µs",
            "to no logging",
            "p99, µs",
            "logging call, µs",
            "off its core, µs",
            "helper's CPU, µs",
            "start, s",
            "drain, s",
            "points delivered",
        ],
        [
            [name]
            + [median(name, figure) for figure in ("step", "slowdown", "p99", "call", "off core", "helper")]
            + [f"{median(name, figure):.2f}" for figure in ("start", "drain")]
            + [median(name, "points")]
            for name in CONTENDERS
        ],
    )
    harness.target("the journal's call, to the inline SDK's", ratio(JOURNAL, "call", INLINE), at_most=0.1)
    harness.target("the call with `wandb`, to `wandb.log`", ratio(WANDB, "call", WANDB_INLINE), at_most=0.1)
    for name in (IDLE, WRITES):
        print(f"- {name}, to the journal's call: {ratio(name, 'call', JOURNAL):.0%}")
    for name in (THINNED, WHOLE):
        harness.target(f"the step with {name}, to no logging", median(name, "slowdown"), at_most=1.15)
    for name in (BASE, THINNED, WHOLE):
        print(f"- rounds of {name}: {', '.join(format(one[name]['slowdown'], '.2f') for one in rounds)}")


if __name__ == "__main__":
    main()
