"""A job that may be stopped or killed at any time, and goes on where it was. `job.sbatch` starts it."""

import os
import sys
from pathlib import Path

import torch

from trainhooks import Hooks
from trainhooks.plugins.autosave import Autosave
from trainhooks.plugins.journal import Journal
from trainhooks.plugins.time_limit import TimeLimit

folder = Path(sys.argv[1])
hooks = Hooks(
    [
        TimeLimit(signals=["SIGUSR1", "SIGTERM"]),
        Autosave(seconds=900),
        Journal(folder / "journals"),
        "huggingface",
    ]
)
batches = hooks.read_dataset("points.csv", batch_size=16, shuffle=True).to_torch()
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
parts = {"model": model, "optimizer": optimizer, "hooks": hooks}
checkpoint = folder / "checkpoint.pt"


def save():
    torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "saving.pt")
    (folder / "saving.pt").replace(checkpoint)  # so that a kill never leaves half a checkpoint


if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)

with hooks.loop(model=model, optimizers=[optimizer]) as loop:
    for _ in loop.epochs(5):
        for batch in loop.iterations(batches):
            loss = (model(batch["x"].float()[:, None])[:, 0] - batch["y"]).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loop.log_metrics({"loss": loss})
            if loop.should_save():
                save()
save()
sys.exit(os.EX_TEMPFAIL if loop.run.requeue else 0)
