"""Accelerate through `hooks.loop()`, with a checkpoint after each epoch. Run it twice to see it resume.

python accelerate_loop.py FOLDER EPOCHS
"""

import logging
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from trainhooks import Hooks


def main(checkpoint, epochs):
    logging.basicConfig(level=logging.WARNING, format="%(message)s", stream=sys.stdout)
    logging.getLogger("trainhooks.plugins.log").setLevel(logging.INFO)
    torch.manual_seed(0)
    inputs = torch.randn(64, 4)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, shuffle=True)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    accelerator = Accelerator()  # first, so that the loop finds its rank
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    hooks = Hooks(["log", "nan-guard"], params={"lr": 0.1})
    accelerator.register_for_checkpointing(hooks)
    if checkpoint.exists():
        accelerator.load_state(checkpoint)

    with hooks.loop() as loop:
        for _ in loop.epochs(epochs):
            for features, target in loop.iterations(loader):
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(model(features), target)
                accelerator.backward(loss)
                optimizer.step()
                loop.log_metrics({"loss": loss})
            loop.end_epoch()  # so that the checkpoint has what plugins do at an epoch's end
            accelerator.save_state(checkpoint)
            loop.log_checkpoint(checkpoint)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
