"""An ordinary LightningCLI project, which knows nothing of trainhooks.

    python train.py fit --config config.yaml

`config.yaml` logs through trainhooks. `before.yaml` is the same with Lightning's own CometLogger.
The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998).
"""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset


class Digits(LightningDataModule):
    def __init__(self, batch_size: int = 100):
        super().__init__()
        self.save_hyperparameters()
        digits = load_digits()
        self.images = torch.tensor(digits.images / 16, dtype=torch.float32)
        self.labels = torch.tensor(digits.target)

    def loader(self, rows):
        return DataLoader(TensorDataset(self.images[rows], self.labels[rows]), self.hparams.batch_size)

    def train_dataloader(self):
        return self.loader(slice(1200))

    def val_dataloader(self):
        return self.loader(slice(1200, 1500))

    def test_dataloader(self):
        return self.loader(slice(1500, None))


class Classifier(LightningModule):
    def __init__(self, width: int = 32, lr: float = 0.02):
        super().__init__()
        self.save_hyperparameters()
        nn = torch.nn
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self.net(images), labels)
        self.log("train/loss", loss)
        self.log("largest_label", labels.max().float(), prog_bar=True, logger=False)
        return loss

    def validation_step(self, batch, index):
        self.log("val/acc", self.accuracy(*batch))
        if index == 0 and not self.trainer.sanity_checking:
            self.logger.experiment.log_image(batch[0][0].cpu().numpy(), name="first digit")

    def test_step(self, batch):
        self.log("test/acc", self.accuracy(*batch))

    def accuracy(self, images, labels):
        return (self.net(images).argmax(1) == labels).float().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


def main(arguments=None):
    LightningCLI(Classifier, Digits, args=arguments, save_config_kwargs={"overwrite": True})


if __name__ == "__main__":
    main()
