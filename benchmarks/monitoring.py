"""What `monitor` and an idle `post-mortem` add to a step of 10 ms."""

import time

import torch

from benchmarks.harness import interleave, table, target
from trainhooks import Hooks

ITERATIONS = 100
STEP_MICROSECONDS = 10_000


def microseconds(plugins):
    """The CPU time of one iteration of a model so small that the plugins' share can be seen."""
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)  # so that nothing fires
    batch = {"input_ids": torch.ones(8, 1024), "attention_mask": torch.ones(8, 1024, dtype=torch.long)}
    with Hooks(plugins, strict=True).loop(model=model, optimizers=[optimizer]) as loop:
        began = time.process_time()
        for rows in loop.iterations([batch] * ITERATIONS):
            loss = model(rows["input_ids"][:, :8]).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loop.log_metrics({"loss": loss})
        return (time.process_time() - began) / ITERATIONS * 1e6


def main():
    torch.set_num_threads(1)
    sets = {"none": [], "monitor": ["monitor"], "both": ["monitor", "post-mortem"]}
    found = interleave({name: lambda one=one: microseconds(one) for name, one in sets.items()}, 101)
    table("One iteration, in µs of CPU", list(found), [list(found.values())])
    share = (found["both"] - found["none"]) / STEP_MICROSECONDS
    target("monitor and post-mortem, in percent of a step of 10 ms", 100 * share, at_most=2)


if __name__ == "__main__":
    main()
