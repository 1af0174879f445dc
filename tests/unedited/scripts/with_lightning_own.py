"""Has hooks of its own in the way that its argument names, or else runs the Tuner first."""

import sys

from common import Rows
from torch.utils.data import DataLoader
from with_lightning import Module, pl

from trainhooks.adapters.lightning import HooksCallback, HooksLogger

way = sys.argv[1]


class Configuring(Module):
    lr = 0.1

    def configure_callbacks(self):
        return [HooksCallback(["journal"])] if way == "configure_callbacks" else []


trainer = pl.Trainer(
    accelerator="cpu",
    max_epochs=1,
    logger=way == "logger" and HooksLogger(["journal"]),
    callbacks=[HooksCallback(["journal"])] if way == "callback" else [],
)
module = Configuring()
module.on_save_checkpoint = lambda checkpoint: None
loader = DataLoader(Rows(3))
if way == "tuner":
    pl.tuner.Tuner(trainer).lr_find(module, loader, num_training=3)
trainer.fit(module, loader)
