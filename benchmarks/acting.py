"""`grad-norm` and `ema` beside torch's own tools, on a model with 300 tensors."""

import time

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.harness import interleave, table, target
from trainhooks import Hooks
from trainhooks.testing import Recorder

STEPS = 20


class Idle(torch.optim.SGD):
    """The update's own time would hide the plugins'."""

    def step(self):
        pass


def microseconds(model, plugins=(), tool=lambda: None):
    """The CPU time of a step, with all that the core does for its plugins."""
    optimizer = Idle(model.parameters())
    loss = torch.zeros((), requires_grad=True)
    with Hooks([*plugins, Recorder()]).loop(model=model, optimizers=[optimizer]) as loop:
        began = time.process_time()
        for _ in loop.iterations(range(STEPS)):
            loss.backward()
            optimizer.step()
            tool()
        return (time.process_time() - began) / STEPS * 1e6


def main():
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(150)))
    model(torch.ones(64)).sum().backward()
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(), use_buffers=True)

    def total_norm():
        torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()

    contenders = {
        "nothing": lambda: microseconds(model),
        "get_total_norm": lambda: microseconds(model, tool=total_norm),
        "grad-norm": lambda: microseconds(model, ["grad-norm"]),
        "AveragedModel": lambda: microseconds(model, tool=lambda: averaged.update_parameters(model)),
        "ema": lambda: microseconds(model, ["ema"]),
    }
    found = interleave(contenders, 21)
    bare = found.pop("nothing")
    added = {name: figure - bare for name, figure in found.items()}
    table("Added to one step of a model with 300 tensors, in µs of CPU", list(added), [list(added.values())])
    target("grad-norm over get_total_norm", added["grad-norm"] / added["get_total_norm"], at_most=1)
    target("ema over AveragedModel", added["ema"] / added["AveragedModel"], at_most=1)


if __name__ == "__main__":
    main()
