"""One plugin, unchanged, under Ignite and under Lightning."""

import torch
from ignite.engine import create_supervised_trainer
from lightning.pytorch import LightningModule, Trainer
from torch.nn.functional import mse_loss

from trainhooks import Hooks, gradient_norm, hookimpl
from trainhooks.adapters.ignite import IgniteAdapter
from trainhooks.adapters.lightning import LightningAdapter


class PrintGradients:
    @hookimpl
    def on_gradients(self, run, optimizer, step):
        print(f"{run.framework} step {step}: gradient norm {gradient_norm(optimizer):.1f}")


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.slope * x

    def training_step(self, batch):
        return mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.25)


batches = torch.utils.data.DataLoader([(torch.ones(1), torch.tensor([2.0]))] * 2)

model = Line()
optimizer = model.configure_optimizers()
engine = create_supervised_trainer(model, optimizer, mse_loss)
IgniteAdapter(Hooks([PrintGradients()])).attach(engine, optimizers=[optimizer])
engine.run(batches)

trainer = Trainer(max_epochs=1, accelerator="cpu", barebones=True)
LightningAdapter(Hooks([PrintGradients()])).attach(trainer)
trainer.fit(Line(), batches)
