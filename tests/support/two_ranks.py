"""Runs scenarios on two real ranks: `python two_ranks.py LAUNCHER FOLDER`. Each rank writes what it saw."""

import contextlib
import json
import math
import os
import signal
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from tests.support.frameworks import DRIVERS, Job, Lightning, LightningSteps
from tests.support.plugins import Act
from trainhooks import Hooks, hookimpl
from trainhooks._runtime import signals
from trainhooks.plugins.early_stop import EarlyStop
from trainhooks.plugins.nan_guard import NanGuard
from trainhooks.plugins.time_limit import TimeLimit

SYNC_EVERY = 4
BATCHES = 10


class Witness:
    """Writes to a file, since a spawned rank's plugins never come back to the parent."""

    def __init__(self, path, *, all_ranks):
        self.path, self.all_ranks = path, all_ranks

    @hookimpl
    def on_run_end(self, run, status, error):
        seen = {
            "status": status,
            "iteration": run.iteration,
            "world_size": run.world_size,
            "id": run.id,
            "reason": run.stop_reason,
            "error": error and f"{type(error).__name__}: {error}",
        }
        with open(f"{self.path}-{run.rank}.jsonl", "a") as file:
            file.write(json.dumps(seen) + "\n")  # older Ray Train replaces `print`


class OnRankOne:
    all_ranks = True

    def __init__(self, deed):
        self.deed = deed

    @hookimpl
    def on_iteration_end(self, run, iteration):
        if (run.rank, iteration) == (1, 5):
            if self.deed == "nan":
                run.log_metrics({"loss": math.nan}, "train")
            else:
                os.kill(os.getpid(), signal.SIGUSR1)


SCENARIOS = {
    "completes": lambda: ["gc"],
    "stop on rank 0": lambda: [Act("iteration_end", 5, rank=0)],
    "stop on rank 1": lambda: [Act("iteration_end", 5, rank=1)],
    "stop at an epoch's end": lambda: [Act("epoch_end", BATCHES, rank=1)],
    "critical error": lambda: [Act("iteration_end", 5, rank=1, error=LookupError("vital"), critical=True)],
    "cannot start": lambda: [Act("run_start", 0, rank=0, error=OSError("no disk"))],
    "early-stop": lambda: [EarlyStop("accuracy", patience=1, min_delta=100)],
    "nan-guard": lambda: [OnRankOne("nan"), NanGuard()],
    "nan before a checkpoint": lambda: [OnRankOne("nan"), NanGuard()],
    "time-limit": lambda: [OnRankOne("signal"), TimeLimit(signals=["SIGUSR1"])],
}


class SyncedSteps(LightningSteps, pl.LightningModule):
    def training_step(self, batch):
        self.log("synced", float(self.global_rank), sync_dist=True, on_epoch=True, batch_size=1)
        return super().training_step(batch)


def run(framework, scenario, folder, **options):
    name = folder / f"{framework}-{scenario}"
    witnesses = [Witness(f"{name}-all", all_ranks=True), Witness(f"{name}-first", all_ranks=False)]
    hooks = Hooks([*witnesses, *SCENARIOS[scenario]()], sync_every=SYNC_EVERY)
    shards_by_itself = framework in ("lightning", "transformers")
    save = 6 if scenario == "nan before a checkpoint" and shards_by_itself else None
    job = Job(
        folder / "checkpoints", save=save, epochs=3, values=(1.0,) * BATCHES * (2 if shards_by_itself else 1)
    )
    if framework == "lightning":
        driver = Lightning(hooks, job, SyncedSteps, devices=2, **{"strategy": "ddp", **options})
    else:
        driver = DRIVERS[framework](hooks, job)
    if not shards_by_itself:  # a collective in every step, as DDP has: a rank that stops alone hangs
        step = job.step
        job.step = lambda weight, batch: dist.all_reduce(torch.ones(1)) or step(weight, batch)
    with contextlib.suppress(Exception):  # the witnesses have it
        driver.train()
    signals._process.stopped_job = None  # each scenario stands for a process of its own


def run_all(frameworks, folder, scenarios=SCENARIOS):
    for framework in frameworks:
        for scenario in scenarios:
            run(framework, scenario, folder)


def main(launcher, folder):
    few = ["stop on rank 1", "critical error"]
    if launcher == "torchrun":
        dist.init_process_group("gloo")
        run_all(["loop", "ignite", "transformers", "lightning"], folder)
    elif launcher == "ddp":
        run_all(["lightning"], folder, few)
    elif launcher == "ddp_spawn":
        for scenario in few:
            run("lightning", scenario, folder, strategy="ddp_spawn")
    elif launcher == "ignite":
        import ignite.distributed as idist

        port = int(os.environ["MASTER_PORT"])
        with idist.Parallel("gloo", nproc_per_node=2, master_port=port, start_method="fork") as parallel:
            parallel.run(lambda rank: run_all(["ignite"], folder, few))
    elif launcher == "ray":
        import ray
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        def train():
            from tests.support.two_ranks import run_all

            run_all(["loop"], folder, few)

        ray.init(address="local", num_cpus=3, include_dashboard=False)
        try:
            config = RunConfig(storage_path=str(folder / "ray"))
            TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
