"""Fits and tests on two ranks with offline Comet: `python lightning_job.py STRATEGY`."""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch

from trainhooks import Hooks
from trainhooks.adapters.lightning import LightningAdapter
from trainhooks.plugins.comet import Comet


class Model(pl.LightningModule):
    def __init__(self, hooks):
        super().__init__()
        self.hooks = hooks
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        comet = self.hooks.plugin("comet")
        comet.experiment.log_other("rank", self.global_rank)
        Path(f"key-{self.global_rank}").write_text(comet.version)
        return self.weight * batch.sum()

    def test_step(self, batch):
        self.log("score", 0.5, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    hooks = Hooks([Comet(save_dir="runs", deadline=90)])
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], max_epochs=1, **quiet)
    LightningAdapter(hooks).attach(trainer)
    model, data = Model(hooks), torch.utils.data.DataLoader(torch.ones(6))
    trainer.fit(model, data)
    trainer.test(model, data, verbose=False)
    if trainer.is_global_zero:
        Path("key-script").write_text(hooks.plugin("comet").version)
