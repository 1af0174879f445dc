"""`grad-norm` and `ema` beside torch's own tools, on a model with 300 tensors."""

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.harness import interleave, seconds, table, target
from trainhooks import Hooks
from trainhooks.plugins.ema import EMA
from trainhooks.plugins.grad_norm import GradNorm
from trainhooks.testing import Recorder

CALLS = 20


def main():
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(150)))
    model(torch.ones(64)).sum().backward()
    optimizer, norm, ema = torch.optim.SGD(model.parameters()), GradNorm(), EMA()
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(), use_buffers=True)
    with Hooks([norm, ema, Recorder()]).loop(model=model, optimizers=[optimizer]) as loop:
        calls = {
            "get_total_norm": lambda: torch.nn.utils.get_total_norm(
                [p.grad for p in model.parameters()]
            ).item(),
            "grad-norm": lambda: norm.on_gradients(loop.run, optimizer, 1),
            "AveragedModel": lambda: averaged.update_parameters(model),
            "ema": lambda: (ema.on_update(loop.run), ema.on_iteration_end()),
        }

        def microseconds(call):
            return lambda: seconds(lambda: [call() for _ in range(CALLS)]) / CALLS * 1e6

        found = interleave({name: microseconds(call) for name, call in calls.items()}, 31)
    table("One step of a model with 300 tensors, in µs", list(found), [list(found.values())])
    target("grad-norm over get_total_norm", found["grad-norm"] / found["get_total_norm"], at_most=1)
    target("ema over AveragedModel", found["ema"] / found["AveragedModel"], at_most=1)


if __name__ == "__main__":
    main()
