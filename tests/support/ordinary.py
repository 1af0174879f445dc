"""An ordinary job: shuffled rows, augmentation, dropout, BatchNorm, accumulation and a scheduler."""

import dataclasses
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from tests.support.frameworks import DRIVERS, BaseJob
from trainhooks import Hooks
from trainhooks.testing import Recorder

ROWS = 34
BATCHES = 9  # of four rows


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Augmented(Dataset):
    """It draws on each of the three generators."""

    def __init__(self, rows=ROWS):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        noise = random.random() + np.random.rand() + torch.rand(2)
        return {"x": torch.cat([torch.tensor([row]), noise]), "labels": torch.tensor([row % 3.0])}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
        self.seen = []  # the rows of each training batch, and "val" for each validation batch

    def forward(self, x, labels=None):
        self.seen.append(x[:, 0].int().tolist() if self.training else "val")
        output = self.layers(x / ROWS)
        return output if labels is None else {"loss": torch.nn.functional.mse_loss(output, labels)}


@dataclasses.dataclass
class Ordinary(BaseJob):
    epochs: int = 3
    accumulate: int = 3
    workers: int = 0
    persistent: bool = False
    batch_size: int = 4
    rows: int = ROWS
    make_loader: object = None  # in place of the shuffled DataLoader
    is_distributed: bool = False

    def loader(self):
        if self.make_loader:
            return self.make_loader()
        dataset = Augmented(self.rows)
        if self.is_distributed:
            ranks = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
            order = {"sampler": DistributedSampler(dataset, *ranks, seed=7)}
        else:
            order = {"shuffle": True}
        self._training = DataLoader(
            dataset, self.batch_size, num_workers=self.workers, persistent_workers=self.persistent, **order
        )
        return self._training

    def end_workers(self):
        """Left to the garbage collector, each would take five seconds."""
        for name in vars(self).keys() & {"_training", "_validation"}:
            vars(self)[name]._iterator = None

    def validation_loader(self):
        if "_validation" not in vars(self):
            rows = [{"x": torch.ones(3), "labels": torch.ones(1)}] * 2
            self._validation = DataLoader(
                rows, 2, num_workers=int(self.persistent), persistent_workers=self.persistent
            )
        return self._validation

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=0.05)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def monai_parts(self):
        shared = {"prepare_batch": lambda batch, *_, **__: (batch["x"], batch["labels"]), "decollate": False}
        trainer = {"loss_function": torch.nn.MSELoss(), "accumulation_steps": self.accumulate}
        return (
            {**shared, **trainer, "train_data_loader": self.loader()},
            {**shared, "val_data_loader": self.validation_loader()},
        )

    def transformers_parts(self):
        if self.make_loader or self.is_distributed:
            return {}
        return {"train_dataset": Augmented(self.rows), "eval_dataset": self.validation_loader().dataset}

    def transformers_options(self):
        return {
            "train_sampling_strategy": "random",
            "per_device_train_batch_size": self.batch_size,
            "dataloader_num_workers": self.workers,
            "dataloader_persistent_workers": self.persistent,
            "optim": "adamw_torch",
            "lr_scheduler_type": "linear",
            "learning_rate": 0.05,
        }


@dataclasses.dataclass
class Outcome:
    weights: dict
    seen: list
    checkpoints: dict  # by iteration
    recorder: Recorder


def train(framework, job, *plugins, resume=None, with_hooks=True, settings=None, net=Net, **options):
    """A resume starts from other generators, and from other weights, as a new process would."""
    job = dataclasses.replace(job)
    job.folder.mkdir(parents=True, exist_ok=True)
    seed = (99 if resume else 0) + (dist.get_rank() if dist.is_initialized() else 0)
    seed_everything(seed)
    recorder = Recorder(all_ranks=True)
    net = net()
    hooks = Hooks([recorder, *plugins], strict=True, **settings or {}) if with_hooks else None
    if framework == "transformers":
        options = {**job.transformers_options(), **options}
    driver = DRIVERS[framework](hooks, job, model=net, **options)
    seed_everything(seed)  # a framework's first import draws
    try:
        driver.train(resume)
    finally:
        job.end_workers()
    recorder.check()
    saved = {
        event.iteration: event.details["path"] for event in recorder.events if event.name == "checkpoint"
    }
    if dist.is_initialized():  # under Ignite, only rank 0 hears of them
        dist.broadcast_object_list(of_rank_0 := [saved])
        (saved,) = of_rank_0
    return Outcome(net.state_dict(), net.seen, saved, recorder)


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=0)


def after(seen, iteration, *, validated):
    """What an unbroken run does after an iteration and, if `validated`, after the validation that follows."""
    rest = seen[[place for place, one in enumerate(seen) if one != "val"][iteration - 1] + 1 :]
    return rest[1:] if validated and rest[:1] == ["val"] else rest
