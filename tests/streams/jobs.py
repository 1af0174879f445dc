"""A job that trains on a stream, saves after every batch and can resume from any of them."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.streams.data import streamed
from tests.support.frameworks import DRIVERS, BaseJob
from trainhooks import Hooks


@dataclass
class Job:
    framework: str
    data: str
    folder: str
    epochs: int = 3
    resume: str | None = None  # a checkpoint
    stop_at: int | None = None  # an iteration
    filtered: bool = False
    workers: int = 0
    validate: bool = False
    options: dict = field(default_factory=dict)  # the framework's own

    def run(self):
        """Returns the ids of each batch trained on, and the final weights."""
        Path(self.folder).mkdir(parents=True, exist_ok=True)
        hooks = Hooks(["huggingface"])
        source = self.data
        if self.filtered:
            source = streamed(source).filter(lambda row: row["id"] % 5).map(lambda row: {"y": row["id"] * 2})
        stream = hooks.read_dataset(source, batch_size=4, shuffle=True, seed=3, shuffle_window=10)
        batches = stream.to_torch(lambda batch: {**batch, "x": batch["x"].float()}, workers=self.workers)
        validation = hooks.read_dataset(self.data, batch_size=16).to_torch() if self.validate else None
        torch.manual_seed(0)
        model = Model()
        RUNNERS[self.framework](self, hooks, model, batches, validation)
        return {"seen": model.seen, "weights": model.linear.weight.tolist(), "validated": model.validated}

    def checkpoint(self, iteration):
        names = {"loop": "{}.pt", "ignite": "checkpoint_{}.pt", "lightning": "{}.ckpt"}
        return f"{self.folder}/{names.get(self.framework, 'checkpoint-{}').format(iteration)}"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 1)
        self.seen, self.validated = [], []

    def forward(self, id, x, **rest):
        self.seen.append(id.tolist())
        return {"loss": (self.linear(x).squeeze(1) - id % 3).pow(2).mean()}


@dataclass
class _OnBatches(BaseJob):
    """What the drivers need to know of a `Job`."""

    batches: object = None
    validation: object = None

    def loader(self):
        return self.batches

    def validation_loader(self):
        return self.validation

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def score(self, model, batch):
        if batch["id"][0] == 0:
            model.validated.append(0)
        model.validated[-1] += len(batch["id"])
        return {}


def _driver(framework, job, hooks, model, batches, validation, settings, **options):
    own = _OnBatches(Path(job.folder), job.epochs, batches=batches, validation=validation, save=1, **settings)
    return DRIVERS[framework](hooks, own, model=model, **options)


def _run_by_hand(framework, job, hooks, model, batches, validation, **options):
    settings = {"validate": 1 if validation else None, "stop_natively_at": job.stop_at}
    driver = _driver(framework, job, hooks, model, batches, validation, settings, **options, **job.options)
    driver.train(job.resume)


def run_lightning(job, hooks, model, batches, validation):
    from lightning.pytorch.callbacks import ModelCheckpoint

    options = dict(job.options)
    when = options.pop("save", "batch")
    saver = ModelCheckpoint(
        job.folder,
        "{step}",
        save_top_k=-1,
        auto_insert_metric_name=False,
        enable_version_counter=False,
        every_n_train_steps=1 if when == "batch" else None,
    )
    settings = {"batch_limit": job.stop_at or options.pop("max_steps", None)}
    options |= {"callbacks": [saver], "num_sanity_val_steps": 2}
    driver = _driver("lightning", job, hooks, model, batches, validation, settings, **options)
    if when == "stop":
        driver.adapter.attach(driver.native, save_at_stop=f"{job.folder}/stop.ckpt")
    driver.train(job.resume)
    if when == "end":
        driver.native.save_checkpoint(job.checkpoint(driver.native.global_step))


def run_transformers(job, hooks, model, batches, validation):
    options = {"ignore_data_skip": True, "lr_scheduler_type": "linear", "logging_steps": 500, **job.options}
    driver = _driver("transformers", job, hooks, model, batches, None, {"validate": None}, **options)
    driver.train(job.resume)


RUNNERS = {
    "loop": functools.partial(_run_by_hand, "loop"),
    # It saves before the adapter hears of the batch.
    "ignite": functools.partial(_run_by_hand, "ignite", attach_last=True),
    "lightning": run_lightning,
    "transformers": run_transformers,
}
