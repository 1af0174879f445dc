"""One job with accumulation and clipping, under each framework and in plain torch without trainhooks."""

import dataclasses
import importlib
import inspect
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.support.frameworks import QUIET_LIGHTNING
from trainhooks import Hooks, hookimpl
from trainhooks.plugins.ema import EMA
from trainhooks.plugins.grad_norm import GradNorm
from trainhooks.plugins.spike_guard import SpikeGuard
from trainhooks.testing import Recorder

DECAY = 0.8


@dataclasses.dataclass
class Job:
    folder: Path
    epochs: int = 2
    length: int = 10
    accumulate: int = 1
    clip: float = 0.5
    spike_in: int | None = None  # a batch of each epoch, from 1
    overflow_in: int | None = None
    scaled: bool = False
    fused: bool = False
    compiled: bool = False
    resume: Path | None = None

    def batches(self):
        rank = dist.get_rank() if dist.is_initialized() else 0
        rows = torch.rand(self.length, 8, 4, generator=torch.Generator().manual_seed(rank)) + 1
        factors = {self.spike_in: 1000.0 if rank == 0 else 1.0, self.overflow_in: 1e36 / 4}
        return [
            {"x": row[:, :3], "labels": 9 * row[:, 3:] * factors.get(n, 1)} for n, row in enumerate(rows, 1)
        ]

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, fused=self.fused)

    def scaler(self):
        return torch.amp.GradScaler("cpu", init_scale=1024, enabled=self.scaled)

    def wrap(self, model):
        model = DistributedDataParallel(model) if dist.is_initialized() else model
        return torch.compile(model, backend="eager") if self.compiled else model

    def ends_group(self, batch):
        return batch % self.accumulate == 0 or batch == self.length

    def step(self, model, optimizer, scaler, batch, number, before_clip, divisor=None):
        """Returns the loss. `before_clip` may return true, for a skip."""
        loss = model(**batch)["loss"]
        scaler.scale(loss / (divisor or self.accumulate)).backward()
        if self.ends_group(number):
            scaler.unscale_(optimizer)
            if not before_clip():
                torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip)
                scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return loss


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 4, bias=False), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)
        )
        self.evaluated = []

    def forward(self, x, labels=None):
        if not self.training:
            self.evaluated.append(self.layers[0].weight.clone())
        with torch.autocast("cpu", enabled=False):
            output = self.layers(x)
            return output if labels is None else {"loss": loss_of(output, labels)}


def loss_of(output, labels):
    """With huge labels it stays finite, but its scaled gradient overflows."""
    return (1 - output * labels).abs().mean()


def by_hand(job, framework):
    """The norms, the skipped steps, the weights and their average, with no part of trainhooks."""
    net = Net()
    model, optimizer, scaler = job.wrap(net), job.optimizer(net), job.scaler()
    average, norms, skipped, step = {n: v.clone() for n, v in net.state_dict().items()}, [], [], 0
    for iteration, batch in enumerate(job.batches() * job.epochs):
        number = iteration % job.length + 1
        group = range(number - (number - 1) % job.accumulate, number + 1)
        # Only the Trainer divides a short last group by its own size.
        divisor = min(job.accumulate, job.length - group[0] + 1) if framework == "transformers" else None

        def before_clip(iteration=iteration, group=group):
            norm = torch.nn.utils.get_total_norm([p.grad.double() for p in net.parameters()]).item()
            if job.overflow_in not in group:
                norms.append((iteration + 1, norm))
            return job.spike_in in group

        job.step(model, optimizer, scaler, batch, number, before_clip, divisor)
        if job.ends_group(number):
            step += 1
            if job.spike_in in group or job.overflow_in in group:
                skipped.append(step)
                continue
            for name, value in net.state_dict().items():
                is_count = not value.is_floating_point()
                average[name] = value.clone() if is_count else DECAY * average[name] + (1 - DECAY) * value
    return {
        "norms": norms,
        "skipped": skipped,
        "steps": step,
        "weights": net.state_dict(),
        "average": average,
    }


def with_plugins(job, framework, *more):
    """The same, from the plugins."""
    recorder, ema, net = Recorder(all_ranks=True, live=True), EMA(DECAY), Net()
    hooks = Hooks([GradNorm(), SpikeGuard(sigmas=20, window=4), ema, "nan-guard", recorder, *more])
    TRAIN[framework](job, hooks, net)
    recorder.check()
    steps = {
        name: [e.details["step"] for e in recorder.events if e.name == name]
        for name in ("gradients", "update")
    }
    averaged = Net()
    ema.copy_to(Holder(averaged) if "lightning" in framework else averaged)
    found = {
        "norms": recorder.series("grad_norm", "system"),
        "skipped": sorted(set(steps["gradients"]) - set(steps["update"])),
        "steps": recorder.runs[0].step,
        "weights": net.state_dict(),
        "average": averaged.state_dict(),
    }
    return found, recorder, net


class Holder(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net


class Signal:
    all_ranks = True

    def __init__(self, name, iteration):
        self.number, self.iteration = signal.Signals[name], iteration

    @hookimpl
    def on_iteration_end(self, iteration):
        if iteration == self.iteration:
            os.kill(os.getpid(), self.number)


def plain_loop(job, hooks, net):
    model, optimizer, scaler = job.wrap(net), job.optimizer(net), job.scaler()
    parts = {"model": net, "optimizer": optimizer, "hooks": hooks}
    for name, state in (torch.load(job.resume, weights_only=True) if job.resume else {}).items():
        parts[name].load_state_dict(state)
    with hooks.loop(model=model, optimizers=[optimizer], scaler=scaler) as loop:
        for _ in loop.epochs(job.epochs):
            for number, batch in loop.iterations(list(enumerate(job.batches(), 1))):
                loop.log_metrics(
                    {"loss": job.step(model, optimizer, scaler, batch, number, loop.gradients_ready)}
                )
                if loop.should_save():
                    torch.save(
                        {name: part.state_dict() for name, part in parts.items()}, job.folder / "saved.pt"
                    )
                    loop.log_checkpoint(job.folder / "saved.pt")
            with loop.evaluation("val") as evaluation:
                for batch in evaluation.batches(job.batches()[:2]):
                    net.eval()(**batch)
            net.train()


class _Resumable(list):
    """Ignite and Lightning start a resumed epoch's data from its first batch."""

    def __init__(self, job, hooks):
        super().__init__(job.batches())
        self.hooks = hooks

    def __iter__(self):
        return iter(self[self.hooks.state_dict()["progress"]["iteration"] % len(self) :])


def ignite(job, hooks, net):
    from ignite.engine import Engine, Events
    from ignite.handlers import Checkpoint, DiskSaver

    from trainhooks.adapters.ignite import IgniteAdapter

    adapter, model, optimizer, scaler = IgniteAdapter(hooks), job.wrap(net), job.optimizer(net), job.scaler()

    def step(engine, batch):
        number = (engine.state.iteration - 1) % job.length + 1
        return job.step(model.train(), optimizer, scaler, batch, number, adapter.gradients_ready)

    engine, evaluator = Engine(step), Engine(lambda _, batch: net.eval()(**batch))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(job.batches()[:2]))
    parts = {"model": net, "optimizer": optimizer, "engine": engine, "hooks": hooks}
    saver = Checkpoint(parts, DiskSaver(job.folder, require_empty=False))
    adapter.attach(
        engine, {"val": evaluator}, model=model, optimizers=[optimizer], scaler=scaler, checkpoint=saver
    )
    if job.resume:
        Checkpoint.load_objects(parts, torch.load(job.resume, weights_only=True))
    engine.run(_Resumable(job, hooks) if job.resume else job.batches(), max_epochs=job.epochs)


def monai(job, hooks, net):
    from monai.engines import IterationEvents, SupervisedEvaluator, SupervisedTrainer
    from monai.handlers import CheckpointLoader, CheckpointSaver, ValidationHandler

    from trainhooks.adapters.ignite import IgniteAdapter

    options = {"prepare_batch": lambda batch, *_, **__: (batch["x"], batch["labels"]), "decollate": False}
    optimizer = job.optimizer(net)
    evaluator = SupervisedEvaluator("cpu", job.batches()[:2], net, epoch_length=2, **options)
    data = _Resumable(job, hooks) if job.resume else job.batches()
    options |= {"epoch_length": job.length, "accumulation_steps": job.accumulate}
    engine = SupervisedTrainer("cpu", job.epochs, data, job.wrap(net), optimizer, loss_of, **options)

    @engine.on(IterationEvents.BACKWARD_COMPLETED)
    def clip():
        if job.ends_group((engine.state.iteration - 1) % job.length + 1):
            torch.nn.utils.clip_grad_norm_(net.parameters(), job.clip)

    parts = {"model": net, "optimizer": optimizer, "engine": engine, "hooks": hooks}
    ValidationHandler(1, evaluator).attach(engine)
    CheckpointSaver(job.folder, parts, save_interval=99).attach(engine)
    if job.resume:
        CheckpointLoader(job.resume, parts).attach(engine)
    IgniteAdapter(hooks).attach(engine, {"val": evaluator})
    engine.run()


def lightning(job, hooks, net, package="lightning.pytorch"):
    from trainhooks.adapters.lightning import LightningAdapter

    pl = importlib.import_module(package)

    class Module(Holder, pl.LightningModule):
        def training_step(self, batch):
            return self.net(**batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            return job.optimizer(net)

        def configure_gradient_clipping(self, *args, **kwargs):  # its own refuses a fused optimizer
            torch.nn.utils.clip_grad_norm_(net.parameters(), job.clip)

    ranks = (
        {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False} if dist.is_initialized() else {}
    )
    trainer = pl.Trainer(
        **QUIET_LIGHTNING,
        **ranks,
        default_root_dir=job.folder,
        logger=False,
        enable_checkpointing=False,
        num_sanity_val_steps=0,
        max_epochs=job.epochs,
        accumulate_grad_batches=job.accumulate,
        plugins=[pl.plugins.MixedPrecision("16-mixed", "cpu", job.scaler())] if job.scaled else [],
    )
    LightningAdapter(hooks).attach(trainer)
    module = torch.compile(Module(net), backend="eager") if job.compiled else Module(net)
    # A list of dicts would be taken for several loaders.
    loaders = [
        torch.utils.data.DataLoader(data, batch_size=None, sampler=sampler)
        for data, sampler in [(job.batches(), _Rest(job, trainer)), (job.batches(), range(2))]
    ]
    safely = {"weights_only": True} if "weights_only" in inspect.signature(trainer.fit).parameters else {}
    trainer.fit(module, *loaders, ckpt_path=job.resume, **safely)


@dataclasses.dataclass
class _Rest:
    job: Job
    trainer: object

    def __len__(self):
        return self.job.length

    def __iter__(self):
        done = self.trainer.fit_loop.epoch_loop.batch_progress.total.processed
        return iter(range(done % self.job.length, self.job.length))


def transformers(job, hooks, net, **options):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from trainhooks.adapters.transformers import TransformersAdapter

    class OwnBatches(Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(job.batches(), collate_fn=lambda rows: rows[0])

        def get_eval_dataloader(self, dataset=None):
            return torch.utils.data.DataLoader(job.batches()[:2], batch_size=None)

    settings = {"save_strategy": "no", "logging_steps": 1, **options}
    arguments = TrainingArguments(
        job.folder,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        num_train_epochs=job.epochs,
        gradient_accumulation_steps=job.accumulate,
        max_grad_norm=job.clip,
        lr_scheduler_type="constant",
        eval_strategy="epoch",
        ddp_backend="gloo" if dist.is_initialized() else None,
        ddp_find_unused_parameters=False,
        **({"torch_compile_backend": "eager"} if job.compiled else {}),
        **settings,
    )
    trainer = OwnBatches(net, arguments, eval_dataset=[0], optimizers=(job.optimizer(net), None))
    trainer.remove_callback(PrinterCallback)
    TransformersAdapter(hooks).attach(trainer)
    accelerator = trainer.accelerator
    if job.scaled:  # Accelerate makes a scaler only on a GPU
        accelerator.scaler, accelerator.native_amp = job.scaler(), True
        accelerator.state._mixed_precision = "fp16"
    try:
        trainer.train(job.resume and str(job.resume))
    finally:
        accelerator.state._mixed_precision = "no"
    return trainer


TRAIN = {
    "loop": plain_loop,
    "ignite": ignite,
    "monai": monai,
    "lightning": lightning,
    "pytorch_lightning": lambda *arguments: lightning(*arguments, package="pytorch_lightning"),
    "transformers": transformers,
}
