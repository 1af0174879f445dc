import importlib
import os

import torch
from common import Net, Rows, finish, options, own_hooks
from torch.utils.data import DataLoader

pl = importlib.import_module(options.package)


class Settings:
    """Not something that `weights_only=True` loads."""


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def on_save_checkpoint(self, checkpoint):
        if not options.resume:
            checkpoint["settings"] = Settings()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.log("score", self.net(**batch)["loss"], sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def main():
    torch.manual_seed(0)
    for fold in range(options.folds):
        callbacks = []
        if options.resume:
            callbacks.append(pl.callbacks.ModelCheckpoint("own", save_last=True, every_n_train_steps=2))
        if options.patience:
            callbacks.append(pl.callbacks.EarlyStopping("score", patience=options.patience, min_delta=100))
        several = options.strategy != "auto" or "RANK" in os.environ
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2 if several else 1,
            strategy=options.strategy,
            max_epochs=4,
            accumulate_grad_batches=2,
            callbacks=callbacks,
            enable_checkpointing=bool(options.resume),
            enable_progress_bar=False,
            logger=False,
        )
        if options.attach is not None:
            from trainhooks.adapters.lightning import LightningAdapter

            LightningAdapter(own_hooks()).attach(trainer)
        module = Module()
        training = DataLoader(Rows(64 if several else 32), batch_size=4, shuffle=True)
        validation = DataLoader(Rows(4), batch_size=4)
        trainer.fit(module, training, validation, ckpt_path=options.resume)
        finish(module, fold)
        if options.strategy != "ddp_spawn":
            trainer.test(module, validation, verbose=False)


if __name__ == "__main__":
    main()
