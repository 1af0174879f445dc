"""Trains one model on handwritten digits under Ignite and under Lightning, with the same plugins.

The data is the UCI optical digits set (E. Alpaydin and C. Kaynak) that ships with scikit-learn.
"""

import logging
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

from trainhooks import Hooks
from trainhooks.adapters.ignite import IgniteAdapter
from trainhooks.adapters.lightning import LightningAdapter
from trainhooks.plugins.comet import Comet
from trainhooks.plugins.journal import Journal

PARAMS = {"epochs": 5, "batch_size": 50, "lr": 0.01, "width": 64}


def write_shards(folder):
    digits = load_digits()
    table = pa.table({"pixels": (digits.data / 16).astype("float32").tolist(), "label": digits.target})
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(3):
        pq.write_table(table.slice(shard * 500, 500), folder / f"train-{shard}.parquet")
    pq.write_table(table.slice(1500), folder / "val-0.parquet")


def as_pair(batch):
    return batch["pixels"].float(), batch["label"]


def train_with_ignite(hooks, network, optimizer, train, val):
    def train_step(engine, batch):
        optimizer.zero_grad()
        loss = cross_entropy(network(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss

    @torch.no_grad()
    def val_step(engine, batch):
        return network(batch[0]), batch[1]

    trainer, evaluator = Engine(train_step), Engine(val_step)
    Accuracy().attach(evaluator, "accuracy")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val))
    IgniteAdapter(hooks).attach(trainer, evaluators={"val": evaluator})
    trainer.run(train, max_epochs=PARAMS["epochs"])


def train_with_lightning(hooks, network, optimizer, train, val):
    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, batch):
            return cross_entropy(self.network(batch[0]), batch[1])

        def validation_step(self, batch):
            correct = self.network(batch[0]).argmax(1) == batch[1]
            self.log("accuracy", correct.float().mean(), batch_size=len(correct))

        def configure_optimizers(self):
            return optimizer

    trainer = pl.Trainer(
        max_epochs=PARAMS["epochs"],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    LightningAdapter(hooks).attach(trainer)
    trainer.fit(Classifier(), train, val)


def main(folder):
    logging.basicConfig(format="  %(message)s", stream=sys.stdout)
    logging.getLogger("trainhooks.plugins.log").setLevel(logging.INFO)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    write_shards(folder / "digits")
    archives = {}
    for name, train_with in (("Ignite", train_with_ignite), ("Lightning", train_with_lightning)):
        print(f"\n{name}")
        comet = Comet(save_dir=folder / "comet", experiment_name=name, online=False)
        hooks = Hooks([comet, Journal(folder / "journals"), "gc", "huggingface", "log"], params=PARAMS)
        size = PARAMS["batch_size"]
        train = hooks.read_dataset(folder / "digits/train-*.parquet", batch_size=size, shuffle=True, seed=0)
        val = hooks.read_dataset(folder / "digits/val-*.parquet", batch_size=size, name="val")
        torch.manual_seed(0)
        width = PARAMS["width"]
        network = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
        optimizer = torch.optim.Adam(network.parameters(), lr=PARAMS["lr"])
        train_with(hooks, network, optimizer, train.to_torch(as_pair), val.to_torch(as_pair))
        archives[name] = next((folder / "comet").glob(f"{comet.version}*.zip"))
    print("\nComet archives (send one with `comet upload FILE`):")
    for name, path in archives.items():
        print(f"  {name}: {path}")
    print(f"Journals (read one with `trainhooks show FILE`): {folder / 'journals'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo"))
