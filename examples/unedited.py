"""An ordinary Lightning script, which knows nothing of trainhooks. The README makes it survive a kill."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(), torch.nn.Linear(64, 1))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    pl.seed_everything(0)
    inputs = torch.randn(4_000, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8, shuffle=True)
    model = Regression()
    pl.Trainer(max_epochs=4, accelerator="cpu", logger=False, enable_checkpointing=False).fit(model, loader)
    print("the sum of all weights is", sum(weight.double().sum().item() for weight in model.parameters()))
