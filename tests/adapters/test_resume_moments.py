"""Checkpoints that each framework saves at moments of its own."""

import dataclasses
import random
import signal
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader, IterableDataset

from tests.support.frameworks import Job, Lightning, LightningSteps, optimizer_for
from tests.support.ordinary import BATCHES, Augmented, Net, Ordinary, after, assert_same_weights, train
from trainhooks import Hooks, hookimpl
from trainhooks.adapters.ignite import IgniteAdapter
from trainhooks.adapters.lightning import HooksLogger
from trainhooks.plugins.huggingface import HuggingFace
from trainhooks.testing import Recorder

pytestmark = pytest.mark.filterwarnings("ignore")


@dataclasses.dataclass
class At:
    iteration: int
    deed: object

    @hookimpl
    def on_iteration_end(self, run, iteration):
        if iteration == self.iteration:
            self.deed(run)


def preempt(run):
    run.stop("preempted", requeue=True)


def signals_in_batch(number, sent):
    class Signalling(Net):
        def forward(self, x, labels=None):
            if self.training and len(self.seen) + 1 == number:
                signal.raise_signal(sent)
            return super().forward(x, labels)

    return Signalling


def resumed_like_unbroken(framework, job, checkpoint, iteration, **options):
    whole = train(framework, dataclasses.replace(job, folder=job.folder / "whole"))
    resumed = train(framework, job, resume=checkpoint, **options)
    assert resumed.seen == after(whole.seen, iteration, validated=False)
    return resumed, whole


@pytest.mark.parametrize(
    "saving", [{"save_last": True}, {}, {"monitor": "step"}], ids=["last", "default", "only the best"]
)
def test_lightning_saves_at_a_stop_whatever_its_checkpoint_callback_keeps(saving, tmp_path):
    def options():
        return {"callbacks": [ModelCheckpoint(tmp_path / "saved", **saving)], "enable_checkpointing": True}

    job = Ordinary(tmp_path)
    stopped = train("lightning", job, At(BATCHES + 2, preempt), **options())
    checkpoint = "last" if saving else stopped.checkpoints[BATCHES + 3]
    assert_same_weights(*resumed_like_unbroken("lightning", job, checkpoint, BATCHES + 3, **options()))


def test_lightnings_slurm_requeue_saves_after_the_update_in_hand(tmp_path, monkeypatch):
    def scontrol(command, **_):
        commands.append(command)
        raise KeyboardInterrupt  # Slurm ends the job

    commands = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", scontrol)
    job = Ordinary(tmp_path)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1)}
    with pytest.raises(SystemExit):
        train("lightning", job, net=signals_in_batch(4, signal.SIGUSR1), plugins=[SLURMEnvironment()])
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert commands == [["scontrol", "requeue", "7"]]
    assert_same_weights(*resumed_like_unbroken("lightning", job, tmp_path / "hpc_ckpt_1.ckpt", 6))


def test_lightning_logs_on_the_same_steps_after_a_resume(tmp_path):
    def logged_at(*plugins, steps, resume=None):
        recorder = Recorder()
        logger = HooksLogger([recorder, *plugins], checkpoint=tmp_path / "requested.ckpt")
        job = Job(tmp_path, values=(1.0,) * 30, batch_limit=steps, validate=None)
        Lightning(None, job, logger=logger, log_every_n_steps=5).train(resume)
        return [iteration for iteration, _ in recorder.series("loss")]

    assert logged_at(At(6, lambda run: run.request_checkpoint()), steps=8) == [5]
    assert logged_at(steps=22, resume=tmp_path / "requested.ckpt") == [10, 15, 20]


@pytest.mark.parametrize("save", ["epoch", 3])
def test_lightning_steps_a_plateau_scheduler_once_for_the_resumed_epoch(save, tmp_path):
    class OnPlateau(LightningSteps):
        def configure_optimizers(self):
            optimizer = optimizer_for(self)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "accuracy"}}

    def losses(hooks, resume=None):
        job = Job(tmp_path, epochs=4, save=save, values=(2.0, 40.0, 600.0))
        Lightning(hooks, job, OnPlateau).train(resume)
        return job.losses

    whole = losses(None)
    assert losses(Hooks()) == whole
    assert losses(Hooks(), tmp_path / "epoch=1-step=6-v1.ckpt") == whole[6:]


@pytest.mark.slow
def test_the_trainers_checkpoint_on_sigterm_stands_at_the_last_update(tmp_path, monkeypatch):
    def at_once(seconds, function):
        return SimpleNamespace(start=function)

    monkeypatch.setattr("transformers.trainer_jit_checkpoint.threading", SimpleNamespace(Timer=at_once))
    job = Ordinary(tmp_path)
    stopped = train("transformers", job, net=signals_in_batch(5, signal.SIGTERM), enable_jit_checkpoint=True)
    (checkpoint,) = stopped.checkpoints.values()
    resumed, whole = resumed_like_unbroken("transformers", job, checkpoint, 3)
    assert resumed.recorder.runs[0].step == whole.recorder.runs[0].step


@pytest.mark.parametrize("event", [Events.EPOCH_STARTED, Events.EPOCH_COMPLETED])
@pytest.mark.parametrize("stop_at", [5, 8])
def test_ignite_saves_at_a_stop_and_steps_the_scheduler_once_in_each_epoch(event, stop_at, tmp_path):
    def rates(*plugins, resume=None):
        seen = []
        optimizer = optimizer_for(torch.nn.Linear(1, 1))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        engine = Engine(lambda engine, batch: seen.append(optimizer.param_groups[0]["lr"]))
        hooks = Hooks(plugins)
        state = {"engine": engine, "optimizer": optimizer, "scheduler": scheduler, "hooks": hooks}
        saver = Checkpoint(state, DiskSaver(tmp_path, require_empty=False))
        engine.add_event_handler(event, lambda: scheduler.step())
        engine.add_event_handler(Events.ITERATION_COMPLETED(every=100), saver)
        IgniteAdapter(hooks).attach(engine)
        if resume:
            Checkpoint.load_objects(state, resume)
        engine.run(range(4), max_epochs=3)
        return seen, saver.last_checkpoint

    first, checkpoint = rates(At(stop_at, preempt))
    assert (len(first), first + rates(resume=checkpoint)[0]) == (stop_at, rates()[0])


class ShuffledByEpoch(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (Augmented()[row] for row in random.Random(self.epoch).sample(range(32), 32))


def test_ignite_resumes_in_the_first_epoch_of_data_without_a_length(tmp_path):
    job = Ordinary(tmp_path, 2, make_loader=lambda: DataLoader(ShuffledByEpoch(), 4), save=3, accumulate=1)
    checkpoint = train("ignite", job).checkpoints[3]
    assert_same_weights(*resumed_like_unbroken("ignite", job, checkpoint, 3))


@pytest.mark.slow
def test_the_trainer_resumes_in_a_later_epoch_of_data_that_shuffles_by_epoch(tmp_path):
    class Streamed(Ordinary):
        def transformers_parts(self):
            return {"train_dataset": ShuffledByEpoch()}

    job = Streamed(tmp_path, batch_limit=9, accumulate=2, save=6, validate=None)
    checkpoint = train("transformers", job).checkpoints[12]
    assert_same_weights(*resumed_like_unbroken("transformers", job, checkpoint, 12))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "step", "accumulate"),
    [("ignite", 3, 1), ("ignite", 8, 1), ("lightning", 3, 1), ("lightning", 3, 3)],
)
def test_a_stream_without_a_length_resumes_in_its_first_epoch(framework, step, accumulate, tmp_path):
    import datasets

    rows = {"x": [[row, 1.0, 2.0] for row in range(32)], "labels": [[1.0]] * 32}
    dataset = datasets.Dataset.from_dict(rows).to_iterable_dataset().filter(bool)

    def run(folder, resume=None):
        source = HuggingFace()

        def batches():
            stream = source.read_dataset(dataset, {"batch_size": 4})
            return stream.to_torch(lambda batch: {name: one.float() for name, one in batch.items()})

        job = Ordinary(tmp_path / folder, 2, make_loader=batches, save=step, accumulate=accumulate)
        return train(framework, job, source, resume=resume)

    whole = run("whole")
    assert_same_weights(run("resumed", whole.checkpoints[min(step * accumulate, 8)]), whole)
