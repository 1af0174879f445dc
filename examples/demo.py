"""Trains one model on handwritten digits under Ignite and under Lightning, with the same plugins.
Then it kills a job with an ordinary DataLoader and dropout, resumes it, and draws the true curve.

The data is the UCI optical digits set (E. Alpaydin and C. Kaynak) that ships with scikit-learn.
"""

import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver
from ignite.metrics import Accuracy
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from trainhooks import Hooks, read_history
from trainhooks.adapters.ignite import IgniteAdapter
from trainhooks.plugins.comet import Comet
from trainhooks.plugins.journal import Journal

PARAMS = {"epochs": 5, "batch_size": 50, "lr": 0.01, "width": 64}
SAVE_AT = 50
KILL_AT = 80


def write_shards(folder):
    from sklearn.datasets import load_digits

    digits = load_digits()
    table = pa.table({"pixels": (digits.data / 16).astype("float32").tolist(), "label": digits.target})
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(3):
        pq.write_table(table.slice(shard * 500, 500), folder / f"train-{shard}.parquet")
    pq.write_table(table.slice(1500), folder / "val-0.parquet")


def as_pair(batch):
    return batch["pixels"].float(), batch["label"]


def read_digits(hooks, folder):
    size = PARAMS["batch_size"]
    train = hooks.read_dataset(folder / "digits/train-*.parquet", batch_size=size, shuffle=True, seed=0)
    val = hooks.read_dataset(folder / "digits/val-*.parquet", batch_size=size, name="val")
    return train.to_torch(as_pair), val.to_torch(as_pair)


def load_digits_whole(folder):
    def rows(pattern):
        table = pq.read_table(sorted((folder / "digits").glob(pattern)))
        return TensorDataset(
            torch.tensor(table["pixels"].to_pylist()), torch.tensor(table["label"].to_pylist())
        )

    size = PARAMS["batch_size"]
    return DataLoader(rows("train-*"), size, shuffle=True), DataLoader(rows("val-*"), size)


def new_model(dropout=0.0):
    torch.manual_seed(0)
    width = PARAMS["width"]
    network = torch.nn.Sequential(
        torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Dropout(dropout), torch.nn.Linear(width, 10)
    )
    return network, torch.optim.Adam(network.parameters(), lr=PARAMS["lr"])


def ignite_trainer(hooks, network, optimizer, val):
    def train_step(engine, batch):
        optimizer.zero_grad()
        loss = cross_entropy(network.train()(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss

    @torch.no_grad()
    def val_step(engine, batch):
        return network.eval()(batch[0]), batch[1]

    trainer, evaluator = Engine(train_step), Engine(val_step)
    Accuracy().attach(evaluator, "accuracy")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val))
    IgniteAdapter(hooks).attach(trainer, evaluators={"val": evaluator})
    return trainer


def train_with_ignite(hooks, train, val):
    ignite_trainer(hooks, *new_model(), val).run(train, max_epochs=PARAMS["epochs"])


def train_with_lightning(hooks, train, val):
    import lightning.pytorch as pl

    from trainhooks.adapters.lightning import LightningAdapter

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    network, optimizer = new_model()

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


def train_unbroken(folder):
    hooks = Hooks([Journal(folder / "unbroken")], params=PARAMS, name="dropout, unbroken")
    train, val = load_digits_whole(folder)
    ignite_trainer(hooks, *new_model(dropout=0.3), val).run(train, max_epochs=PARAMS["epochs"])


def train_until_killed(folder):
    """The first call saves once and is killed later. The second goes on from that checkpoint."""
    show_log_lines()
    hooks = Hooks([Journal(folder / "resumed"), "log"], params=PARAMS, name="dropout, killed and resumed")
    train, val = load_digits_whole(folder)
    network, optimizer = new_model(dropout=0.3)
    trainer = ignite_trainer(hooks, network, optimizer, val)
    state = {"trainer": trainer, "network": network, "optimizer": optimizer, "hooks": hooks}
    checkpoint = folder / f"checkpoint_{SAVE_AT}.pt"
    if checkpoint.exists():
        Checkpoint.load_objects(state, checkpoint)
    else:
        saver = Checkpoint(
            state, DiskSaver(folder, require_empty=False), global_step_transform=lambda *_: SAVE_AT
        )
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=SAVE_AT), saver)
        trainer.add_event_handler(Events.ITERATION_STARTED(once=KILL_AT + 1), kill_this_process)
    trainer.run(train, max_epochs=PARAMS["epochs"])
    checkpoint.unlink()


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)


def show_log_lines():
    logging.basicConfig(format="  %(message)s", stream=sys.stdout)
    logging.getLogger("trainhooks.plugins.log").setLevel(logging.INFO)


def main(folder):
    sys.stdout.reconfigure(line_buffering=True)
    show_log_lines()
    write_shards(folder / "digits")
    archives = {}
    for name, train_with in (("Ignite", train_with_ignite), ("Lightning", train_with_lightning)):
        print(f"\n{name}, with the plugins comet, journal, gc, huggingface and log")
        comet = Comet(save_dir=folder / "comet", experiment_name=name, online=False)
        plugins = [comet, Journal(folder / "journals"), "gc", "huggingface", "log"]
        hooks = Hooks(plugins, params=PARAMS, name=name)
        train_with(hooks, *read_digits(hooks, folder))
        archives[name] = next((folder / "comet").glob(f"{comet.version}*.zip"))

    print(f"\nA shuffled DataLoader and dropout: a checkpoint at iteration {SAVE_AT}, kill -9 at {KILL_AT}")
    doomed = multiprocessing.get_context("spawn").Process(target=train_until_killed, args=[folder])
    doomed.start()
    doomed.join()
    print(f"  the process ended with {signal.Signals(-doomed.exitcode).name}\n\nThe resume")
    train_until_killed(folder)

    train_unbroken(folder)

    journals = [folder / name for name in ("journals", "unbroken", "resumed")]
    ignite, lightning = read_history(journals[0])[-2:]
    print(f"\nIterations {SAVE_AT + 1} to {KILL_AT} were logged twice, and the true curve has each once")
    for job, twin in ((lightning, ignite), (read_history(journals[2])[-1], read_history(journals[1])[-1])):
        losses = job.series("loss")
        same = sum(ours == theirs for ours, theirs in zip(losses, twin.series("loss"), strict=True))
        print(f"  {job.name}: {same} of {len(losses)} losses equal those of {twin.name!r} to the last bit")

    print("\nThe picture")
    plot = ["plot", *journals, "-o", folder / "curves.png"]
    subprocess.run([sys.executable, "-m", "trainhooks.cli", *plot], check=True)
    print("\nComet archives (send one with `comet upload FILE`)")
    for name, path in archives.items():
        print(f"  {name}: {path}")
    print(f"\nTo see the kill and the resume: trainhooks show {folder / 'resumed'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo"))
