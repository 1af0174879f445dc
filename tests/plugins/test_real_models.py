"""The built-in plugins, crossed with what real jobs have, beside a loop that is written by hand."""

import contextlib
import dataclasses
from collections.abc import Callable
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import clip_grad_norm_, parametrizations, prune

from tests.support.optimizers import Lookahead, ScheduleFree, TwoPasses
from trainhooks import ConfigError, Hooks
from trainhooks.plugins.ema import EMA
from trainhooks.plugins.spike_guard import SpikeGuard
from trainhooks.testing import Recorder

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_empty_folder")]

STEPS = 8
SPIKE = 6
DECAY = 0.4  # the warm-up reaches it at the fifth update
BATCHES = torch.randn(STEPS, 8, 4, generator=torch.Generator().manual_seed(0))


def quantise(net):
    from torch.ao import quantization

    net.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(net, inplace=True)


def tie(net):
    net[3].weight = net[0].weight


def checkpoint_activations(net):
    net[1] = checkpoint_wrapper(net[1])


def prune_midway(net, step):
    if step == 3:
        prune.l1_unstructured(net[0], "weight", 0.5)


def under_fabric(net, optimizer):
    from lightning import Fabric

    return Fabric(accelerator="cpu").setup(net, optimizer)


def under_accelerate(net, optimizer):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(net, optimizer)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


@dataclasses.dataclass
class Job:
    change: Callable = lambda net: None
    before_step: Callable = lambda net, step: None
    optimizer: Callable = sgd
    wrap: Callable = lambda net, optimizer: (net, optimizer)
    scaled: bool = False


JOBS = {
    "BatchNorm": Job(),
    "spectral norm": Job(lambda net: nn.utils.spectral_norm(net[0])),
    "parametrized spectral norm": Job(lambda net: parametrizations.spectral_norm(net[0])),
    "pruning": Job(before_step=prune_midway),
    "quantisation": Job(quantise),
    "tied weights": Job(tie),
    "frozen weights": Job(lambda net: net[0].requires_grad_(False)),
    "activation checkpointing": Job(checkpoint_activations),
    "Fabric": Job(wrap=under_fabric),
    "Accelerate": Job(wrap=under_accelerate),
    "torch.compile": Job(wrap=lambda net, optimizer: (torch.compile(net, backend="eager"), optimizer)),
    "a scaler": Job(scaled=True),
    "a wrapper": Job(optimizer=lambda parameters: Lookahead(sgd(parameters))),
    "a wrapper and a scaler": Job(optimizer=lambda parameters: Lookahead(sgd(parameters)), scaled=True),
    "two passes": Job(optimizer=TwoPasses),
    "schedule-free": Job(optimizer=ScheduleFree),
}
SLOW = ("Fabric", "Accelerate", "torch.compile")
every_job = pytest.mark.parametrize(
    "job",
    [pytest.param(job, id=name, marks=[pytest.mark.slow] * (name in SLOW)) for name, job in JOBS.items()],
)


class Training:
    def __init__(self, job):
        torch.manual_seed(0)
        self.job = job
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 4))
        job.change(self.net)
        own = job.optimizer(list(self.net.parameters()))
        self.innermost = getattr(own, "optimizer", getattr(own, "base_optimizer", own))
        self.model, self.optimizer = job.wrap(self.net, own)
        self.scaler = torch.amp.GradScaler("cpu", enabled=job.scaled)
        self.norms = []

    def backward(self, step):
        batch = BATCHES[step - 1]
        loss = (self.model(batch) - batch).square().mean() * (1000 if step == SPIKE else 1)
        self.scaler.scale(loss).backward()
        return loss

    def step(self, step):
        self.job.before_step(self.net, step)
        loss = self.backward(step)
        has_two_passes = isinstance(self.optimizer, TwoPasses)
        if has_two_passes:
            self.optimizer.first_step()
            self.backward(step)
        self.scaler.unscale_(self.optimizer)
        self.norms.append(clip_grad_norm_(self.net.parameters(), 0.5).item())
        self.optimizer.second_step() if has_two_passes else self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss

    def under(self, *plugins):
        with Hooks(plugins, strict=True).loop(model=self.model, optimizers=[self.optimizer]) as loop:
            for step in loop.iterations(range(1, STEPS + 1)):
                loop.log_metrics({"loss": self.step(step)})
            self.trained = self.weights()
            with loop.evaluation():
                self.evaluated = self.weights()
            torch.testing.assert_close(self.weights(), self.trained, rtol=0, atol=0)
        return self

    def weights(self):
        return {name: value.clone() for name, value in self.net.state_dict().items()}

    def statistics(self):
        (norm,) = [module for module in self.net.modules() if isinstance(module, nn.BatchNorm1d)]
        return [norm.running_mean, norm.running_var, norm.num_batches_tracked]


@every_job
def test_plugins_that_watch_see_the_true_norms_and_leave_every_bit_alone(job):
    expected = Training(job)
    for step in range(1, STEPS + 1):
        expected.step(step)
    recorder = Recorder(live=True)
    found = Training(job).under("grad-norm", "nan-guard", "post-mortem", "early-stop", "watchdog", recorder)
    torch.testing.assert_close(found.weights(), expected.weights(), rtol=0, atol=0)
    assert [norm for _, norm in recorder.series("grad_norm", "system")] == pytest.approx(expected.norms)
    assert [event.details["step"] for event in recorder.events if event.name == "update"] == [*range(1, 9)]
    assert recorder.runs[0].step == STEPS


@every_job
def test_spike_guard_leaves_out_the_update_and_its_running_statistics(job):
    expected = Training(job)
    for step in range(1, STEPS + 1):
        with contextlib.ExitStack() as skip:
            if step == SPIKE:
                skip.enter_context(mock.patch.object(expected.innermost, "step"))
                for statistic in expected.statistics():
                    skip.callback(statistic.copy_, statistic.clone())
                for name, buffer in expected.net.named_buffers():
                    if name.endswith(("min_val", "max_val")):
                        skip.callback(buffer.copy_, buffer.clone())
            expected.step(step)
    found = Training(job).under(SpikeGuard(sigmas=50, window=4))
    torch.testing.assert_close(found.weights(), expected.weights(), rtol=0, atol=0)


@every_job
def test_ema_averages_parameters_and_statistics_and_copies_the_rest(job):
    if job.optimizer is ScheduleFree:
        with pytest.raises(ConfigError, match="schedule-free"):
            Training(job).under("ema")
        return
    expected = Training(job)
    averaged = [*expected.net.parameters(), *expected.statistics()[:2]]
    averages = [tensor.detach().clone() for tensor in averaged]
    for step in range(1, STEPS + 1):
        expected.step(step)
        kept = min(DECAY, (1 + step) / (10 + step))
        averages = [kept * old + (1 - kept) * new for old, new in zip(averages, averaged, strict=True)]
    found = Training(job).under(ema := EMA(DECAY))
    torch.testing.assert_close(found.trained, expected.weights(), rtol=0, atol=0)
    for tensor, average in zip(averaged, averages, strict=True):
        tensor.data.copy_(average)
    fresh = Training(job)
    job.before_step(fresh.net, 3)
    ema.copy_to(fresh.model)
    for weights in (found.evaluated, found.weights(), fresh.weights()):
        torch.testing.assert_close(weights, expected.weights())
