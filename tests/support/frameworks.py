"""One small job, and a driver that runs it under each real framework."""

import dataclasses
import importlib
import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

LEARNING_RATE = 0.25


@dataclasses.dataclass
class Job:
    """Moves one weight towards each batch's value: with this learning rate, half the way in each step."""

    folder: Path
    epochs: int = 2
    values: tuple = (2.0, 4.0, 6.0)
    sized: bool = True
    accumulate: int = 1
    batch_limit: int | None = None
    validate: str | int | None = "epoch"
    save: str | int | None = None
    stop_natively_at: int | None = None
    fail_in: str | None = None
    error: BaseException | None = None
    losses: list = dataclasses.field(default_factory=list)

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

    def due(self, setting, iteration):
        return isinstance(setting, int) and iteration % setting == 0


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


class PlainLoop:
    def __init__(self, hooks, job):
        self.hooks, self.job, self.model = hooks, job, Model()

    def train(self, resume=None):
        job, optimizer = self.job, optimizer_for(self.model)
        if resume:
            saved = torch.load(resume, weights_only=True)
            self.model.load_state_dict(saved["model"])
            if "hooks" in saved:
                self.hooks.load_state_dict(saved["hooks"])
        with self.hooks.loop() as loop:
            for _ in loop.epochs(job.epochs):
                for batch in loop.iterations(job.loader()):
                    iteration = loop.run.iteration + 1
                    loss = job.step(self.model.weight, batch)
                    (loss / job.accumulate).backward()
                    if iteration % job.accumulate == 0:
                        optimizer.step()
                        optimizer.zero_grad()
                    loop.log_metrics({"loss": loss})
                    self.follow_up(loop, job.due(job.validate, iteration), job.due(job.save, iteration))
                    if iteration == job.stop_natively_at:
                        return
                    if iteration == job.batch_limit:
                        break
                if not loop.should_stop():
                    self.follow_up(loop, job.validate == "epoch", job.save == "epoch")

    def follow_up(self, loop, validate, save):
        if validate:
            loop.log_metrics({"accuracy": self.job.evaluate(self.model.weight)}, stage="val")
        if save:
            state = {"model": self.model.state_dict(), "hooks": self.hooks.state_dict()}
            path = self.job.folder / f"{loop.run.iteration}.pt"
            torch.save(state, path)
            loop.log_checkpoint(path)

    def test(self):
        with self.hooks.loop("test") as loop:
            loop.log_metrics({"accuracy": self.job.evaluate(self.model.weight)}, stage="test")


class Ignite:
    def __init__(self, hooks, job):
        from ignite.engine import Events
        from ignite.handlers import Checkpoint, DiskSaver

        from trainhooks.adapters.ignite import IgniteAdapter

        self.job, self.model = job, Model()
        self.native = engine = self.make_trainer(job, self.model)
        evaluator, self.tester = (self.make_evaluator(job, self.model) for _ in range(2))
        self.to_save = {"model": self.model, "engine": engine, **({"hooks": hooks} if hooks else {})}
        if hooks:
            self.adapter = IgniteAdapter(hooks)
            self.adapter.attach(engine, evaluators={"val": evaluator, "test": self.tester})

        def when(setting):
            return Events.EPOCH_COMPLETED if setting == "epoch" else Events.ITERATION_COMPLETED(every=setting)

        run_evaluator = self.run_evaluator
        if job.validate:
            engine.add_event_handler(when(job.validate), lambda: run_evaluator(evaluator))
        if job.save:
            saver = DiskSaver(job.folder, require_empty=False)
            engine.add_event_handler(when(job.save), Checkpoint(self.to_save, saver, n_saved=None))
        if job.stop_natively_at:
            engine.add_event_handler(
                Events.ITERATION_COMPLETED(once=job.stop_natively_at), lambda e: e.terminate()
            )

    @staticmethod
    def make_trainer(job, model):
        from ignite.engine import Engine

        optimizer = optimizer_for(model)

        def step(engine, batch):
            loss = job.step(model.weight, batch)
            (loss / job.accumulate).backward()
            if engine.state.iteration % job.accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
            return loss

        return Engine(step)

    @staticmethod
    def make_evaluator(job, model):
        from ignite.engine import Engine, Events

        evaluator = Engine(lambda engine, batch: job.evaluate(model.weight))
        evaluator.add_event_handler(
            Events.EPOCH_COMPLETED, lambda e: e.state.metrics.update(accuracy=e.state.output)
        )
        return evaluator

    @staticmethod
    def run_evaluator(evaluator):
        evaluator.run([0])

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
        self.native.run(self.job.loader(), **limit)

    def test(self):
        self.run_evaluator(self.tester)


class Monai(Ignite):
    @staticmethod
    def make_trainer(job, model):
        from monai.engines import SupervisedTrainer

        return SupervisedTrainer(
            "cpu",
            job.epochs,
            DataLoader(
                job.dataset(), collate_fn=lambda rows: dict.fromkeys(("image", "label"), torch.tensor([rows]))
            ),
            model,
            optimizer_for(model),
            loss_function=job.step,
            inferer=lambda image, network: network.weight.reshape(1, 1),
        )

    @staticmethod
    def make_evaluator(job, model):
        from ignite.metrics import Average
        from monai.engines import SupervisedEvaluator

        return SupervisedEvaluator(
            "cpu",
            DataLoader([{"image": torch.zeros(1), "label": torch.zeros(1)}]),
            model,
            inferer=lambda image, network: torch.tensor([[job.evaluate(network.weight)]]),
            key_val_metric={"accuracy": Average(output_transform=lambda output: output[0]["pred"].item())},
        )

    @staticmethod
    def run_evaluator(evaluator):
        evaluator.run()

    def train(self, resume=None):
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


QUIET_LIGHTNING = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Lightning:
    package = "lightning.pytorch"

    def __init__(self, hooks, job, steps=LightningSteps, **options):
        from trainhooks.adapters.lightning import LightningAdapter

        self.pl = pl = importlib.import_module(self.package)
        self.job = job
        self.model = steps(job) if issubclass(steps, torch.nn.Module) else self.join(steps)(job)
        saving = {"every_n_train_steps": job.save} if isinstance(job.save, int) else {}
        settings = {
            **QUIET_LIGHTNING,
            "default_root_dir": job.folder,
            "logger": False,
            "enable_checkpointing": bool(job.save),
            "callbacks": [pl.callbacks.ModelCheckpoint(job.folder, save_top_k=-1, **saving)]
            if job.save
            else [],
            "max_epochs": job.epochs,
            "max_steps": job.batch_limit or -1,
            "accumulate_grad_batches": job.accumulate,
            "limit_val_batches": None if job.validate else 0,
            "num_sanity_val_steps": 0 if job.fail_in else 2,
        }
        if isinstance(job.validate, int):
            settings.update(val_check_interval=job.validate, check_val_every_n_epoch=None)
        self.native = pl.Trainer(**{**settings, **options})
        if hooks:
            self.adapter = LightningAdapter(hooks)
            self.adapter.attach(self.native)

    def join(self, steps):
        return type("Module", (steps, self.pl.LightningModule), {})

    def train(self, resume=None):
        self.native.fit(self.model, self.job.loader(), DataLoader([0]), ckpt_path=resume)

    def test(self):
        self.native.test(self.model, DataLoader([0]), verbose=False)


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
    def __init__(self, hooks, job, **options):
        from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

        from trainhooks.adapters.transformers import TransformersAdapter

        def strategy(setting):
            return "steps" if isinstance(setting, int) else setting or "no"

        class StopNatively(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                control.should_training_stop |= state.global_step == job.stop_natively_at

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
            "max_steps": job.batch_limit or (-1 if job.sized else job.epochs * len(job.values)),
            "gradient_accumulation_steps": job.accumulate,
            "optim": "sgd",
            "learning_rate": LEARNING_RATE,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0,
            "logging_steps": 1,
            "eval_strategy": strategy(job.validate),
            "eval_steps": job.validate if isinstance(job.validate, int) else None,
            "save_strategy": strategy(job.save),
            "save_steps": job.save if isinstance(job.save, int) else 500,
            "ddp_backend": "gloo" if "RANK" in os.environ else None,
        }
        self.job, self.model = job, _TransformersModel(job)
        self.native = Trainer(
            self.model,
            TrainingArguments(**{**settings, **options}),
            _collate_labels,
            train_dataset=job.dataset(),
            eval_dataset=[0.0],
            compute_metrics=lambda result: {"accuracy": result.predictions[0]},
            callbacks=[StopNatively()],
        )
        self.native.remove_callback(PrinterCallback)
        if hooks:
            self.adapter = TransformersAdapter(hooks)
            self.adapter.attach(self.native)

    def train(self, resume=None):
        self.native.train(resume and str(resume))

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
