"""What an event costs: alone, in a real Ignite loop and in a real Lightning loop. And the import time."""

import gc
import itertools
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from statistics import median

import lightning.pytorch as pl
import torch
from ignite.engine import Engine, Events

from benchmarks.harness import interleave, table, target
from trainhooks import Hooks, hookimpl
from trainhooks.adapters.ignite import IgniteAdapter
from trainhooks.adapters.lightning import LightningAdapter


class Plugin:
    seen = 0

    @hookimpl
    def on_iteration_end(self, iteration):
        self.seen = iteration


class Handler:
    seen = 0

    def on_iteration(self, engine):
        self.seen = engine.state.iteration


class Callback(pl.Callback):
    seen = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen = batch_idx + 1


def nanoseconds_each(work, count, listeners):
    gc.collect(0)
    start = time.perf_counter_ns()
    work()
    elapsed = time.perf_counter_ns() - start
    assert all(listener.seen == count for listener in listeners)
    return elapsed / count


def bare_event(listeners, through_pluggy, count=20_000):
    plugins = [Plugin() for _ in range(listeners)]
    hooks = Hooks(plugins)
    with hooks.loop() as loop:
        loop.start_epoch()
        call, run, end_iteration = hooks._manager.hook.on_iteration_end, loop.run, loop.end_iteration

        def pluggy():
            for iteration in range(1, count + 1):
                call(run=run, iteration=iteration, epoch=1)

        def ours():
            for _ in range(count):
                end_iteration()

        return nanoseconds_each(pluggy if through_pluggy else ours, count, plugins)


def ignite_iteration(kind, listeners, count=5_000):
    engine, added = Engine(lambda engine, batch: 1.0), [kind() for _ in range(listeners)]
    if kind is Plugin:
        IgniteAdapter(Hooks(added)).attach(engine)
    else:
        for handler in added:
            engine.add_event_handler(Events.ITERATION_COMPLETED, handler.on_iteration)
    return nanoseconds_each(lambda: engine.run(range(count)), count, added)


class Idle(pl.LightningModule):
    """Does no work of its own, and times its batches from the inside, without the trainer's set-up."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.moments = []

    def training_step(self, batch):
        self.moments.append(time.perf_counter_ns())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.0)


def lightning_iteration(kind, listeners, count=300):
    added, module = [kind() for _ in range(listeners)], Idle()
    trainer = pl.Trainer(
        max_epochs=1, accelerator="cpu", barebones=True, callbacks=added if kind is Callback else []
    )
    if kind is Plugin:
        LightningAdapter(Hooks(added)).attach(trainer)
    trainer.fit(module, range(count))
    assert all(listener.seen == count for listener in added)
    steps = sorted(later - earlier for earlier, later in itertools.pairwise(module.moments))
    return steps[len(steps) // 2]


def in_a_loop(framework, iteration, native, rounds):
    cases = [(native, 0), (native, 1), (Plugin, 1), (native, 10), (Plugin, 10)]
    found = [{case: iteration(*case) for case in cases} for _ in range(rounds)]
    # Differences within a round, since the machine's speed drifts by more than a listener costs.
    added = {case: float(median(one[case] - one[native, 0] for one in found)) for case in cases}
    table(
        f"Added to each {framework} iteration of {median(one[native, 0] for one in found):,.0f} ns, in ns",
        ["listeners", f"native {native.__name__.lower()}s", "plugins with their adapter", "ratio"],
        [(n, added[native, n], added[Plugin, n], added[Plugin, n] / added[native, n]) for n in (1, 10)],
    )
    target(f"{framework}, 10 plugins over 10 native", added[Plugin, 10] / added[native, 10], at_most=0.6)


def import_milliseconds(module, cache):
    """Both from cached bytecode, as an installed package has it."""
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment)) * 1e3


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    cases = list(itertools.product((0, 1, 10), (True, False)))
    found = interleave({case: lambda case=case: bare_event(*case) for case in cases}, 15)
    table(
        "One event, in ns",
        ["plugins", "pluggy call", "trainhooks, counting and containing errors", "ratio"],
        [(n, found[n, True], found[n, False], found[n, False] / found[n, True]) for n in (0, 1, 10)],
    )
    target("10 plugins, ours over pluggy", found[10, False] / found[10, True], at_most=0.25)
    in_a_loop("Ignite", ignite_iteration, Handler, 101)
    in_a_loop("Lightning", lightning_iteration, Callback, 31)
    with tempfile.TemporaryDirectory() as cache:
        names = ("pluggy", "trainhooks")
        imports = interleave({name: lambda name=name: import_milliseconds(name, cache) for name in names}, 15)
    table("Import, in ms", list(imports), [list(imports.values())])
    target("import trainhooks over import pluggy", imports["trainhooks"] / imports["pluggy"], at_most=3)


if __name__ == "__main__":
    main()
