"""One training job under each framework, which can save after every batch and resume from any of them."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.streams.data import streamed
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
        prefix = "checkpoint-" if self.framework == "transformers" else ""
        return f"{self.folder}/{prefix}{iteration}{'.ckpt' if self.framework == 'lightning' else ''}"


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 1)
        self.seen, self.validated = [], []

    def forward(self, id, x, **rest):
        self.seen.append(id.tolist())
        return {"loss": (self.linear(x).squeeze(1) - id % 3).pow(2).mean()}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    model(**batch)["loss"].backward()
    if torch.distributed.is_initialized():
        for parameter in model.parameters():
            torch.distributed.all_reduce(parameter.grad)
    optimizer.step()


def is_first_rank():
    return os.environ.get("RANK", "0") == "0"


def run_loop(job, hooks, model, batches, validation):
    optimizer = model.optimizer()
    parts = {"model": model, "optimizer": optimizer, "hooks": hooks}
    if job.resume:
        for name, state in torch.load(job.resume, weights_only=True).items():
            parts[name].load_state_dict(state)
    with hooks.loop() as loop:
        for _ in loop.epochs(job.epochs):
            for batch in loop.iterations(batches):
                step(model, optimizer, batch)
                if validation:
                    model.validated.append(sum(len(one["id"]) for one in validation))
                state = {name: part.state_dict() for name, part in parts.items()}
                if is_first_rank():
                    torch.save(state, job.checkpoint(loop.run.iteration))
                if loop.run.iteration == job.stop_at:
                    return


def run_ignite(job, hooks, model, batches, validation):
    from ignite.engine import Engine, Events
    from ignite.handlers import Checkpoint

    from trainhooks.adapters.ignite import IgniteAdapter

    optimizer = model.optimizer()
    engine = Engine(lambda engine, batch: step(model, optimizer, batch))
    parts = {"model": model, "optimizer": optimizer, "engine": engine, "hooks": hooks}

    # Added before the adapter, so that it saves before the adapter hears of the batch.
    @engine.on(Events.ITERATION_COMPLETED)
    def save():
        if validation:
            sizes = []
            Engine(lambda _, batch: sizes.append(len(batch["id"]))).run(validation)
            model.validated.append(sum(sizes))
        state = {name: part.state_dict() for name, part in parts.items()}
        if is_first_rank():
            torch.save(state, job.checkpoint(engine.state.iteration))
        if engine.state.iteration == job.stop_at:
            engine.terminate()

    IgniteAdapter(hooks).attach(engine)
    if job.resume:
        Checkpoint.load_objects(parts, torch.load(job.resume, weights_only=True))
    if not job.resume or engine.state.iteration < job.epochs * engine.state.epoch_length:
        engine.run(batches, max_epochs=job.epochs, **job.options)


def run_lightning(job, hooks, model, batches, validation):
    import lightning.pytorch as pl
    from lightning.pytorch.callbacks import ModelCheckpoint

    from trainhooks.adapters.lightning import LightningAdapter

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return model(**batch)["loss"]

        def on_validation_start(self):
            model.validated.append(0)

        def validation_step(self, batch):
            model.validated[-1] += len(batch["id"])

        def configure_optimizers(self):
            return model.optimizer()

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
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    trainer = pl.Trainer(
        max_epochs=job.epochs,
        max_steps=job.stop_at or options.pop("max_steps", -1),
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        **options,
    )
    LightningAdapter(hooks).attach(
        trainer, save_at_stop=f"{job.folder}/stop.ckpt" if when == "stop" else None
    )
    trainer.fit(Module(), batches, validation, ckpt_path=job.resume)
    if when == "end":
        trainer.save_checkpoint(job.checkpoint(trainer.global_step))


def run_transformers(job, hooks, model, batches, validation):
    from transformers import Trainer, TrainingArguments

    from trainhooks.adapters.transformers import TransformersAdapter

    class StreamTrainer(Trainer):
        def get_train_dataloader(self):
            return batches

    arguments = TrainingArguments(
        job.folder,
        num_train_epochs=job.epochs,
        ignore_data_skip=True,
        save_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        **job.options,
    )
    trainer = StreamTrainer(model, arguments)
    TransformersAdapter(hooks).attach(trainer)
    trainer.train(resume_from_checkpoint=job.resume)


RUNNERS = {
    "loop": run_loop,
    "ignite": run_ignite,
    "lightning": run_lightning,
    "transformers": run_transformers,
}
