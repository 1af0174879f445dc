import sys

from common import Rows, finish, options, other_arguments, own_hooks
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader
from with_lightning import Module


class WithData(Module):
    def train_dataloader(self):
        return DataLoader(Rows(32), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Rows(4), batch_size=4)


class Command(LightningCLI):
    def before_fit(self):
        if options.attach is not None:
            from trainhooks.adapters.lightning import LightningAdapter

            LightningAdapter(own_hooks()).attach(self.trainer)


sys.argv[1:] = ["fit", "--seed_everything=0", "--trainer.max_epochs=2", *other_arguments]
finish(Command(WithData, trainer_defaults={"accelerator": "cpu", "enable_progress_bar": False}).model)
