"""One job with accumulation and clipping, under each framework and in plain torch without trainhooks."""

import dataclasses
import functools
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.support.frameworks import DRIVERS, BaseJob
from trainhooks import Hooks, hookimpl
from trainhooks.plugins.ema import EMA
from trainhooks.plugins.grad_norm import GradNorm
from trainhooks.plugins.spike_guard import SpikeGuard
from trainhooks.testing import Recorder

DECAY = 0.8


@dataclasses.dataclass
class Job(BaseJob):
    clip: float | None = 0.5
    length: int = 10
    spike_in: int | None = None  # a batch of each epoch, from 1
    overflow_in: int | None = None
    fused: bool = False
    resume: Path | None = None
    order: object = None  # the loader's sampler

    acts = True

    def batches(self):
        rank = dist.get_rank() if dist.is_initialized() else 0
        rows = torch.rand(self.length, 8, 4, generator=torch.Generator().manual_seed(rank)) + 1
        factors = {self.spike_in: 1000.0 if rank == 0 else 1.0, self.overflow_in: 1e36 / 4}
        return [
            {"x": row[:, :3], "labels": 9 * row[:, 3:] * factors.get(n, 1)} for n, row in enumerate(rows, 1)
        ]

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, fused=self.fused)

    def loader(self):
        return DataLoader(self.batches(), sampler=self.order, collate_fn=lambda rows: rows[0])

    def validation_loader(self):
        return DataLoader(self.batches()[:2], batch_size=None)

    def ends_group(self, iteration):
        batch = (iteration - 1) % self.length + 1
        return batch % self.accumulate == 0 or batch == self.length

    def monai_parts(self):
        common = {"prepare_batch": lambda batch, *_, **__: (batch["x"], batch["labels"]), "decollate": False}
        trainer = {"train_data_loader": self.loader(), "accumulation_steps": self.accumulate}
        evaluator = {"val_data_loader": self.validation_loader()}
        return {**common, **trainer, "loss_function": loss_of}, {**common, **evaluator}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 4, bias=False), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
        )
        self.evaluated = []

    def forward(self, x, labels=None):
        if not self.training:
            self.evaluated.append(self.layers[0].weight.clone())
        with torch.autocast("cpu", enabled=False):
            output = self.layers(x)
            return output if labels is None else {"loss": loss_of(output, labels)}


def loss_of(output, labels):
    """With huge labels it stays finite, but its scaled gradient overflows."""
    return (1 - output * labels).abs().mean()


def by_hand(job, framework):
    """The norms, the skipped steps, the weights and their average, with no part of trainhooks."""
    net = Net()
    model, optimizer, scaler = job.wrap(net), job.optimizer(net), job.scaler()
    average, norms, skipped, step = {n: v.clone() for n, v in net.state_dict().items()}, [], [], 0
    for iteration, batch in enumerate(job.batches() * job.epochs):
        number = iteration % job.length + 1
        group = range(number - (number - 1) % job.accumulate, number + 1)
        # Only the Trainer divides a short last group by its own size.
        divisor = min(job.accumulate, job.length - group[0] + 1) if framework == "transformers" else None

        def before_clip(iteration=iteration, group=group):
            norm = torch.nn.utils.get_total_norm([p.grad.double() for p in net.parameters()]).item()
            if job.overflow_in not in group:
                norms.append((iteration + 1, norm))
            return job.spike_in in group

        if number == group[0]:
            statistics = [buffer.clone() for buffer in net.buffers()]
        job.train_on(model, optimizer, scaler, batch, number, before_clip, divisor)
        if job.ends_group(number):
            step += 1
            if job.spike_in in group or job.overflow_in in group:
                skipped.append(step)
                torch._foreach_copy_(list(net.buffers()), statistics)
                continue
            for name, value in net.state_dict().items():
                is_count = not value.is_floating_point()
                average[name] = value.clone() if is_count else DECAY * average[name] + (1 - DECAY) * value
    return {
        "norms": norms,
        "skipped": skipped,
        "steps": step,
        "weights": net.state_dict(),
        "average": average,
    }


def with_plugins(job, framework, *more):
    """The same, from the plugins."""
    recorder, ema, net = Recorder(all_ranks=True, live=True), EMA(DECAY, warmup=False), Net()
    hooks = Hooks([GradNorm(), SpikeGuard(sigmas=20, window=4), ema, "nan-guard", recorder, *more])
    TRAIN[framework](job, hooks, net)
    recorder.check()
    steps = {
        name: [e.details["step"] for e in recorder.events if e.name == name]
        for name in ("gradients", "update")
    }
    trained = hooks.state_dict()["plugins"]["ema"]["trained"]
    averaged = Net()
    ema.copy_to(Holder(averaged) if "lightning" in framework else averaged)
    found = {
        "norms": recorder.series("grad_norm", "system"),
        "skipped": sorted(set(steps["gradients"]) - set(steps["update"])),
        "steps": recorder.runs[0].step,
        "weights": net.state_dict() | {name.removeprefix("net."): one for name, one in trained.items()},
        "average": net.state_dict(),
    }
    torch.testing.assert_close(averaged.state_dict(), net.state_dict(), rtol=0, atol=0)
    return found, recorder, net


class Holder(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net


class Signal:
    all_ranks = True

    def __init__(self, name, iteration):
        self.number, self.iteration = signal.Signals[name], iteration

    @hookimpl
    def on_iteration_end(self, iteration):
        if iteration == self.iteration:
            os.kill(os.getpid(), self.number)


def train(framework, job, hooks, net, **options):
    """Returns the framework's trainer."""
    driver = DRIVERS[framework](hooks, job, model=net, **options)
    driver.train(job.resume)
    return getattr(driver, "native", None)


TRAIN = {framework: functools.partial(train, framework) for framework in DRIVERS}
