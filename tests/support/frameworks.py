"""A driver for each real framework, and the smallest job that they can run.

A job says what to train and when to validate and save. Other jobs derive from `BaseJob`, as in `acting.py`.
"""

import dataclasses
import importlib
import inspect
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

LEARNING_RATE = 0.25


@dataclasses.dataclass
class BaseJob:
    """A subclass adds `loader()` and `validation_loader()`. Its model takes a batch and gives a "loss"."""

    folder: Path
    epochs: int = 2
    accumulate: int = 1
    batch_limit: int | None = None
    validate: str | int | None = "epoch"
    save: str | int | None = None
    stop_natively_at: int | None = None
    clip: float | None = None
    scaled: bool = False
    compiled: bool = False

    acts = False  # whether the adapter is told of the model, the optimizer and the moment before clipping
    sanity_steps = 0

    def optimizer(self, model):
        return optimizer_for(model)

    def scheduler(self, optimizer):
        """One that is stepped after each epoch's batches."""
        return

    def scaler(self):
        return torch.amp.GradScaler("cpu", init_scale=1024, enabled=self.scaled)

    def wrap(self, model):
        model = DistributedDataParallel(model) if dist.is_initialized() else model
        return torch.compile(model, backend="eager") if self.compiled else model

    def loss(self, model, batch):
        return model(**batch)["loss"]

    def score(self, model, batch):
        """Returns the metrics of a validation batch."""
        model(**batch)
        return {}

    def ends_group(self, iteration):
        return iteration % self.accumulate == 0

    def train_on(self, model, optimizer, scaler, batch, iteration, before_clip, divisor=None):
        """The step of a loop written by hand. Returns the loss. `before_clip` may return true, for a skip."""
        loss = self.loss(model.train(), batch)
        scaler.scale(loss / (divisor or self.accumulate)).backward()
        if self.ends_group(iteration):
            scaler.unscale_(optimizer)
            if not (self.acts and before_clip()):
                self.clip_gradients(model)
                scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return loss

    def clip_gradients(self, model):
        if self.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip)

    def due(self, setting, iteration):
        return isinstance(setting, int) and iteration % setting == 0

    def monai_parts(self):
        """The arguments in which MONAI's trainer and evaluator differ from job to job."""
        raise NotImplementedError

    def transformers_parts(self):
        """The Trainer's arguments for the data. Without them, it is given the job's loaders as they are."""
        return {}


@dataclasses.dataclass
class Job(BaseJob):
    """Moves one weight towards each batch's value: with this learning rate, half the way in each step."""

    values: tuple = (2.0, 4.0, 6.0)
    sized: bool = True
    fail_in: str | None = None
    error: BaseException | None = None
    losses: list = dataclasses.field(default_factory=list)

    @property
    def sanity_steps(self):
        return 0 if self.fail_in else 2

    def maybe_fail(self, where):
        if where == self.fail_in and (where in ("validation", "first batch") or len(self.losses) == 4):
            raise self.error

    def step(self, weight, batch):
        self.maybe_fail("step")
        loss = ((weight - batch) ** 2).sum()
        self.losses.append(loss.item())
        return loss

    def evaluate(self, weight):
        self.maybe_fail("validation")
        return weight.item()

    def dataset(self):
        return _Rows(self) if self.sized else _UnsizedRows(self)

    def loader(self):
        return DataLoader(self.dataset(), collate_fn=torch.tensor)

    def validation_loader(self):
        return DataLoader([0])

    def wrap(self, model):
        return model

    def loss(self, model, batch):
        return self.step(model.weight, batch)

    def score(self, model, batch):
        return {"accuracy": self.evaluate(model.weight)}

    def monai_parts(self):
        from ignite.metrics import Average

        def collate(rows):
            return dict.fromkeys(("image", "label"), torch.tensor([rows]))

        trainer = {
            "train_data_loader": DataLoader(self.dataset(), collate_fn=collate),
            "loss_function": self.step,
            "inferer": lambda image, network: network.weight.reshape(1, 1),
        }
        evaluator = {
            "val_data_loader": DataLoader([{"image": torch.zeros(1), "label": torch.zeros(1)}]),
            "inferer": lambda image, network: torch.tensor([[self.evaluate(network.weight)]]),
            "key_val_metric": {"accuracy": Average(output_transform=lambda output: output[0]["pred"].item())},
        }
        return trainer, evaluator

    def transformers_parts(self):
        return {
            "data_collator": _collate_labels,
            "train_dataset": self.dataset(),
            "eval_dataset": [0.0],
            "compute_metrics": lambda result: {"accuracy": result.predictions[0]},
        }


class _Rows(Dataset):
    def __init__(self, job):
        self.job = job

    def __len__(self):
        return len(self.job.values)

    def __getitem__(self, index):
        self.job.maybe_fail("first batch")
        if index == 1 and self.job.fail_in == "data" and len(self.job.losses) >= 3:
            raise self.job.error
        return self.job.values[index]


class _UnsizedRows(IterableDataset):
    def __init__(self, job):
        self.job = job

    def __iter__(self):
        return iter(self.job.values)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)


def set_epoch(loader, epoch):
    if isinstance(getattr(loader, "sampler", None), DistributedSampler):
        loader.sampler.set_epoch(epoch)


def is_first_rank():
    return not (dist.is_initialized() and dist.get_rank())


class PlainLoop:
    def __init__(self, hooks, job, model=None):
        self.hooks = hooks
        self.job = job
        self.model = model or Model()
        self.optimizer = job.optimizer(self.model)
        self.scheduler = job.scheduler(self.optimizer)
        self.to_save = {"model": self.model, "optimizer": self.optimizer, "hooks": hooks}
        if self.scheduler:
            self.to_save["scheduler"] = self.scheduler

    def train_without_hooks(self, model, scaler):
        batches = self.job.loader()
        for epoch in range(self.job.epochs):
            set_epoch(batches, epoch)
            for iteration, batch in enumerate(batches, epoch * len(batches) + 1):
                self.job.train_on(model, self.optimizer, scaler, batch, iteration, None)
            self.scheduler.step()
            self.evaluate(self.job.validation_loader())

    def train(self, resume=None):
        job = self.job
        model = job.wrap(self.model)
        scaler = job.scaler()
        if self.hooks is None:
            self.train_without_hooks(model, scaler)
            return
        for name, state in (torch.load(resume, weights_only=True) if resume else {}).items():
            self.to_save[name].load_state_dict(state)
        parts = {"model": model, "optimizers": [self.optimizer], "scaler": scaler} if job.acts else {}
        batches = job.loader()
        saved_at = None
        with self.hooks.loop(**parts) as loop:
            for epoch in loop.epochs(job.epochs):
                set_epoch(batches, epoch - 1)
                for batch in loop.iterations(batches):
                    iteration = loop.run.iteration + 1
                    loss = job.train_on(model, self.optimizer, scaler, batch, iteration, loop.gradients_ready)
                    loop.log_metrics({"loss": loss})
                    if job.acts and loop.should_save():
                        self.save(loop, "saved.pt")
                        saved_at = iteration
                    self.follow_up(loop, job.due(job.validate, iteration), job.due(job.save, iteration))
                    if iteration == job.stop_natively_at:
                        return
                    if iteration == job.batch_limit:
                        break
                if not loop.should_stop():
                    if self.scheduler:
                        self.scheduler.step()
                    self.follow_up(loop, job.validate == "epoch", job.save == "epoch")
            if job.acts and loop.run.requeue and saved_at != loop.run.iteration:
                self.save(loop, "saved.pt")

    def follow_up(self, loop, validate, save):
        if validate and self.job.acts:
            with loop.evaluation("val") as evaluation:
                self.evaluate(evaluation.batches(self.job.validation_loader()))
        elif validate:
            loop.log_metrics(self.evaluate(self.job.validation_loader()), stage="val")
        if save:
            self.save(loop, f"{loop.run.iteration}.pt")

    def evaluate(self, batches):
        return [self.job.score(self.model.eval(), batch) for batch in batches][-1]

    def save(self, loop, name):
        if dist.is_initialized():
            loop.should_stop(sync=True)
        state = {name: part.state_dict() for name, part in self.to_save.items()}
        if is_first_rank():
            torch.save(state, self.job.folder / name)
        if dist.is_initialized():
            dist.barrier()
        loop.log_checkpoint(self.job.folder / name)

    def test(self):
        with self.hooks.loop("test") as loop:
            loop.log_metrics(self.evaluate(self.job.validation_loader()), stage="test")


class Ignite:
    """With `attach_last`, the job's own handlers are added first, so they come before the adapter's."""

    def __init__(self, hooks, job, model=None, *, attach_last=False, **run_options):
        from ignite.engine import Events

        from trainhooks.adapters.ignite import IgniteAdapter

        self.job = job
        self.model = model or Model()
        self.optimizer = job.optimizer(self.model)
        self.run_options = run_options
        self.adapter = hooks and IgniteAdapter(hooks)
        self.to_save = {"model": self.model, "optimizer": self.optimizer}
        self.native, parts = self.make_trainer()
        self.to_save |= {"engine": self.native, **({"hooks": hooks} if hooks else {})}
        if scheduler := job.scheduler(self.optimizer):
            self.to_save["scheduler"] = scheduler
            self.native.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
        self.native.add_event_handler(
            Events.EPOCH_STARTED, lambda e: set_epoch(e.state.dataloader, e.state.epoch)
        )
        self.evaluator = self.make_evaluator()
        self.tester = self.make_evaluator()
        if attach_last:
            self.add_handlers()
        if hooks:
            self.adapter.attach(self.native, {"val": self.evaluator, "test": self.tester}, **parts())
        if not attach_last:
            self.add_handlers()

    def add_handlers(self):
        from ignite.engine import Events

        def when(setting):
            return Events.EPOCH_COMPLETED if setting == "epoch" else Events.ITERATION_COMPLETED(every=setting)

        job = self.job
        engine = self.native
        if job.validate:
            engine.add_event_handler(when(job.validate), self.run_evaluator, self.evaluator, job)
        if job.save:
            engine.add_event_handler(when(job.save), _ignite_saver(self.to_save, job.folder))
        if job.stop_natively_at:
            engine.add_event_handler(
                Events.ITERATION_COMPLETED(once=job.stop_natively_at), lambda engine: engine.terminate()
            )

    def make_trainer(self):
        """Returns the engine, and a function for the other arguments of `attach`."""
        from ignite.engine import Engine

        # The step must not hold the driver, which would keep the engine alive.
        job = self.job
        optimizer = self.optimizer
        model = job.wrap(self.model)
        scaler = job.scaler()
        before_clip = self.adapter and self.adapter.gradients_ready

        def step(engine, batch):
            return job.train_on(model, optimizer, scaler, batch, engine.state.iteration, before_clip)

        def parts():
            saver = _ignite_saver(self.to_save, job.folder)
            return {"model": model, "optimizers": [optimizer], "scaler": scaler, "checkpoint": saver}

        return Engine(step), parts if job.acts else dict

    def make_evaluator(self):
        from ignite.engine import Engine, Events

        job = self.job
        model = self.model
        evaluator = Engine(lambda engine, batch: job.score(model.eval(), batch))
        evaluator.add_event_handler(Events.EPOCH_COMPLETED, lambda e: e.state.metrics.update(e.state.output))
        return evaluator

    @staticmethod
    def run_evaluator(evaluator, job):
        evaluator.run(job.validation_loader())

    def restore(self, resume):
        from ignite.handlers import Checkpoint

        if resume:
            saved = torch.load(resume, weights_only=True)
            Checkpoint.load_objects({key: self.to_save[key] for key in saved}, saved)

    def train(self, resume=None):
        self.restore(resume)
        if self.job.batch_limit and not hasattr(self.native.state, "max_iters"):
            import pytest

            pytest.skip("this Ignite has no max_iters")
        limit = (
            {"max_iters": self.job.batch_limit} if self.job.batch_limit else {"max_epochs": self.job.epochs}
        )
        self.native.run(self.job.loader(), **limit, **self.run_options)

    def test(self):
        self.run_evaluator(self.tester, self.job)


def _ignite_saver(to_save, folder):
    from ignite.handlers import Checkpoint, DiskSaver

    return Checkpoint(to_save, DiskSaver(folder, require_empty=False), n_saved=None)


class Monai(Ignite):
    def make_trainer(self):
        from monai.engines import IterationEvents, SupervisedTrainer
        from monai.handlers import CheckpointSaver

        job = self.job
        model = self.model
        engine = SupervisedTrainer(
            "cpu", job.epochs, network=job.wrap(model), optimizer=self.optimizer, **job.monai_parts()[0]
        )

        @engine.on(IterationEvents.BACKWARD_COMPLETED)
        def clip(engine):
            if job.ends_group(engine.state.iteration):
                job.clip_gradients(model)

        if job.acts:  # the adapter finds it, and the other parts, by itself
            CheckpointSaver(job.folder, self.to_save, save_interval=99).attach(engine)
        return engine, dict

    def make_evaluator(self):
        from monai.engines import SupervisedEvaluator

        return SupervisedEvaluator("cpu", network=self.model, **self.job.monai_parts()[1])

    def add_handlers(self):
        from monai.handlers import ValidationHandler

        if self.job.acts:
            ValidationHandler(1, self.evaluator).attach(self.native)
        else:
            super().add_handlers()

    @staticmethod
    def run_evaluator(evaluator, job):
        evaluator.run()

    def train(self, resume=None):
        from monai.handlers import CheckpointLoader

        if resume and self.job.acts:
            CheckpointLoader(resume, self.to_save).attach(self.native)
        else:
            self.restore(resume)
        self.native.run()


class LightningSteps:
    """Joined with either package's LightningModule."""

    def __init__(self, job):
        super().__init__()
        self.job, self.weight = job, torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch):
        loss = self.job.step(self.weight, batch)
        if len(self.job.losses) == self.job.stop_natively_at:
            self.trainer.should_stop = True
        return loss

    def validation_step(self, batch):
        self.log("accuracy", self.job.evaluate(self.weight), batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        return optimizer_for(self)


class _HoldsModel:
    """The steps of a job that brings a model of its own."""

    def __init__(self, job, net):
        super().__init__()
        self.job = job
        self.net = net

    def training_step(self, batch):
        return self.job.loss(self.net, batch)

    def validation_step(self, batch):
        self.job.score(self.net, batch)

    def configure_optimizers(self):
        optimizer = self.job.optimizer(self.net)
        scheduler = self.job.scheduler(optimizer)
        return ([optimizer], [scheduler]) if scheduler else optimizer

    def configure_gradient_clipping(self, optimizer, *args, **kwargs):  # its own refuses a fused optimizer
        if self.job.scaled and optimizer.defaults.get("fused"):
            self.trainer.precision_plugin.scaler.unscale_(optimizer)
        self.job.clip_gradients(self.net)


QUIET_LIGHTNING = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Lightning:
    package = "lightning.pytorch"

    def __init__(self, hooks, job, steps=LightningSteps, model=None, **options):
        from trainhooks.adapters.lightning import LightningAdapter

        pl = importlib.import_module(self.package)
        self.pl = pl
        self.job = job
        if model:
            self.model = self.join(_HoldsModel)(job, model)
        else:
            self.model = steps(job) if issubclass(steps, torch.nn.Module) else self.join(steps)(job)
        saving = {"every_n_train_steps": job.save} if isinstance(job.save, int) else {}
        savers = [pl.callbacks.ModelCheckpoint(job.folder, save_top_k=-1, **saving)] if job.save else []
        settings = {
            **QUIET_LIGHTNING,
            "default_root_dir": job.folder,
            "logger": False,
            "enable_checkpointing": bool(job.save),
            "callbacks": savers,
            "max_epochs": job.epochs,
            "max_steps": job.batch_limit or -1,
            "accumulate_grad_batches": job.accumulate,
            "limit_val_batches": None if job.validate else 0,
            "num_sanity_val_steps": job.sanity_steps,
        }
        if isinstance(job.validate, int):
            settings.update(val_check_interval=job.validate, check_val_every_n_epoch=None)
        if job.scaled:
            settings.update(plugins=[pl.plugins.MixedPrecision("16-mixed", "cpu", job.scaler())])
        if model and dist.is_initialized():
            settings.update(devices=dist.get_world_size(), strategy="ddp", use_distributed_sampler=False)
        self.native = pl.Trainer(**{**settings, **options})
        if hooks:
            self.adapter = LightningAdapter(hooks)
            self.adapter.attach(self.native)

    def join(self, steps):
        return type("Module", (steps, self.pl.LightningModule), {})

    def train(self, resume=None):
        job = self.job
        module = torch.compile(self.model, backend="eager") if job.compiled else self.model
        can_be_safe = "weights_only" in inspect.signature(self.pl.Trainer.fit).parameters
        safely = {"weights_only": True} if can_be_safe else {}
        self.native.fit(module, job.loader(), job.validation_loader(), ckpt_path=resume, **safely)

    def test(self):
        self.native.test(self.model, self.job.validation_loader(), verbose=False)


class PytorchLightning(Lightning):
    package = "pytorch_lightning"


class _TransformersModel(Model):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def forward(self, labels):
        if self.training:
            return {"loss": self.job.step(self.weight, labels)}
        return {"loss": torch.zeros(()), "logits": torch.tensor([self.job.evaluate(self.weight)])}


def _collate_labels(rows):
    return {"labels": torch.tensor(rows)}


class Transformers:
    def __init__(self, hooks, job, model=None, callbacks=(), **options):
        from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

        from trainhooks.adapters.transformers import TransformersAdapter

        def strategy(setting):
            return "steps" if isinstance(setting, int) else setting or "no"

        class StopNatively(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                control.should_training_stop |= state.global_step == job.stop_natively_at

        class OwnLoaders(Trainer):
            def get_train_dataloader(self):
                return job.loader()

            def get_eval_dataloader(self, dataset=None):
                return job.validation_loader()

        is_unsized = isinstance(job, Job) and not job.sized
        settings = {
            "output_dir": str(job.folder),
            "use_cpu": True,
            "report_to": [],
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
            "remove_unused_columns": False,
            "train_sampling_strategy": "sequential",
            "per_device_train_batch_size": 1,
            "num_train_epochs": job.epochs,
            "max_steps": job.batch_limit or (job.epochs * len(job.values) if is_unsized else -1),
            "gradient_accumulation_steps": job.accumulate,
            "optim": "sgd",
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "max_grad_norm": job.clip or 0,
            "logging_steps": 1,
            "eval_strategy": strategy(job.validate),
            "eval_steps": job.validate if isinstance(job.validate, int) else None,
            "save_strategy": strategy(job.save),
            "save_steps": job.save if isinstance(job.save, int) else 500,
            "ddp_backend": "gloo" if "RANK" in os.environ else None,
            "ddp_find_unused_parameters": False,
            "torch_compile_backend": "eager" if job.compiled else None,
        }
        self.job = job
        self.model = model or _TransformersModel(job)
        data = job.transformers_parts()
        self.native = (Trainer if data else OwnLoaders)(
            self.model,
            TrainingArguments(**{**settings, **options}),
            callbacks=[StopNatively(), *callbacks],
            **data or {"eval_dataset": [0], "optimizers": (job.optimizer(model), None)},
        )
        self.native.remove_callback(PrinterCallback)
        if hooks:
            self.adapter = TransformersAdapter(hooks)
            self.adapter.attach(self.native)

    def train(self, resume=None):
        accelerator = self.native.accelerator
        if self.job.scaled:  # Accelerate makes a scaler only on a GPU
            accelerator.scaler = self.job.scaler()
            accelerator.native_amp = True
            accelerator.state._mixed_precision = "fp16"
        try:
            self.native.train(resume and str(resume))
        finally:
            accelerator.state._mixed_precision = "no"

    def test(self):
        self.native.predict([0.0])


DRIVERS = {
    "loop": PlainLoop,
    "ignite": Ignite,
    "monai": Monai,
    "lightning": Lightning,
    "pytorch_lightning": PytorchLightning,
    "transformers": Transformers,
}
