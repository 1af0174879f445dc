"""An ordinary job resumes to the weights of an unbroken run, under every loop."""

import dataclasses
import importlib
import random
import signal
from collections import Counter

import pytest

from tests.support.frameworks import DRIVERS
from tests.support.ordinary import BATCHES, ROWS, Net, Ordinary, after, assert_same_weights, train
from tests.support.processes import call_on_ranks
from trainhooks import hookimpl
from trainhooks.adapters._adapter import running

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LOADERS = {
    "no workers": {},
    "workers": {"workers": 2},
    "persistent workers": {"workers": 2, "persistent": True},
}
COUNTS_UPDATES = ("lightning", "pytorch_lightning", "transformers")


def each_update(framework):
    return 1 if framework in COUNTS_UPDATES else 3


def resumes_from_every_moment(framework, job):
    def changed(name, **settings):
        return dataclasses.replace(job, folder=job.folder / name, **settings)

    untouched = train(framework, changed("untouched"), with_hooks=False)
    by_update = train(framework, changed("updates", save=each_update(framework)))
    by_epoch = train(framework, changed("epochs", save="epoch"))
    for whole in (by_update, by_epoch):
        assert_same_weights(whole, untouched)

    # From an epoch's last batch, and from that resume's own checkpoint in mid-epoch.
    first = train(
        framework, changed("first", save=each_update(framework)), resume=by_update.checkpoints[BATCHES]
    )
    second = train(framework, changed("second"), resume=first.checkpoints[BATCHES + 3])
    from_the_end = train(framework, changed("third"), resume=by_epoch.checkpoints[BATCHES])
    from_mid_epoch = train(framework, changed("fourth"), resume=by_update.checkpoints[3])
    for resumed, iteration, validated in (
        (first, BATCHES, False),
        (second, BATCHES + 3, False),
        (from_the_end, BATCHES, True),
        (from_mid_epoch, 3, False),
    ):
        assert resumed.seen == after(untouched.seen, iteration, validated=validated), (framework, iteration)
        assert_same_weights(resumed, untouched)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("framework", DRIVERS)
def test_a_resume_from_any_moment_gives_an_unbroken_runs_weights(framework, loader, tmp_path, caplog):
    resumes_from_every_moment(framework, Ordinary(tmp_path, **LOADERS[loader]))
    assert "not exact" not in caplog.text


def test_it_holds_on_two_ranks(tmp_path):
    def on_each_rank():
        for framework in ("loop", "ignite", "monai", "lightning", "transformers"):
            workers = LOADERS["persistent workers" if framework in ("loop", "lightning") else "no workers"]
            job = Ordinary(
                tmp_path / framework, rows=68, is_distributed=framework != "transformers", **workers
            )
            resumes_from_every_moment(framework, job)
        return "held"

    assert call_on_ranks(on_each_rank) == ["held", "held"]


@pytest.mark.parametrize("framework", ["loop", "ignite", "lightning", "transformers"])
def test_from_two_ranks_to_one_each_step_has_the_same_rows(framework, tmp_path, caplog):
    job = Ordinary(tmp_path, 2, rows=72, is_distributed=framework != "transformers", validate=None)
    one_order = {"data_seed": 7} if framework == "transformers" else {}  # each rank has a seed of its own

    def on_each_rank():
        whole = train(framework, dataclasses.replace(job, save=each_update(framework)), **one_order)
        return whole.seen, whole.checkpoints[BATCHES + 3]

    (first, checkpoint), (second, _) = call_on_ranks(on_each_rank)
    alone = train(framework, dataclasses.replace(job, batch_size=8), resume=checkpoint, **one_order)
    expected = [sorted(one + other) for one, other in zip(first, second, strict=True)]
    assert [sorted(rows) for rows in alone.seen] == expected[BATCHES + 3 :]
    assert "saved on 2 ranks" in caplog.text


@pytest.mark.parametrize("framework", DRIVERS)
def test_a_save_between_accumulated_batches_goes_on_at_the_last_update(framework, tmp_path, caplog):
    saved = []

    class SavesInside:
        @hookimpl
        def on_iteration_end(self, run, iteration):
            if iteration == BATCHES + 5:
                saved.append(run.checkpoint_iteration)

    job = Ordinary(tmp_path, 2, save=None if framework in COUNTS_UPDATES else BATCHES + 5)
    options = {"callbacks": [saves_inside(framework, tmp_path)]} if framework in COUNTS_UPDATES else {}
    whole = train(framework, job, SavesInside(), **options)
    (checkpoint,) = whole.checkpoints.values()
    resumed = train(framework, dataclasses.replace(job, save=None), resume=checkpoint)
    assert (saved, resumed.seen) == ([BATCHES + 3], after(whole.seen, BATCHES + 3, validated=False))
    assert resumed.recorder.runs[0].step == whole.recorder.runs[0].step
    assert caplog.text.count("between accumulated batches") == 1


def saves_inside(framework, folder):
    """As a timed checkpoint and the Trainer's on SIGTERM do."""
    if framework == "transformers":
        from transformers import TrainerCallback

        class AtSubstep(TrainerCallback):
            substeps = 0

            def on_substep_end(self, *args, **kwargs):
                self.substeps += 1
                if self.substeps == 10:
                    trainer = running[-1].trainer
                    trainer._save_checkpoint(trainer.model, None)

        return AtSubstep()

    class AtBatch(importlib.import_module(DRIVERS[framework].package).Callback):
        def on_train_batch_end(self, trainer, module, output, batch, index):
            if (trainer.current_epoch, index) == (1, 4):
                trainer.save_checkpoint(folder / "inside.ckpt")

    return AtBatch()


class SignalsAtRandom(Net):
    """At a seeded moment: in a forward or a backward pass, or in a validation."""

    countdown = 0

    def tick(self, *_):
        self.countdown -= 1
        if self.countdown == 0:
            signal.raise_signal(signal.SIGTERM)

    def forward(self, x, labels=None):
        self.tick()
        output = super().forward(x, labels)
        if self.training:
            (output if labels is None else output["loss"]).register_hook(self.tick)
        return output


@pytest.mark.parametrize("framework", [name for name in DRIVERS if name != "pytorch_lightning"])
def test_signals_at_random_moments_leave_every_row_in_exactly_one_update(framework, tmp_path, caplog):
    class Acting(Ordinary):
        acts = True

        def ends_group(self, iteration):
            return (iteration - 1) % BATCHES + 1 in (2, 4, 6, 8, 9)

    job = Acting(tmp_path, accumulate=2, save="epoch" if framework in COUNTS_UPDATES else None)
    whole = train(framework, dataclasses.replace(job, folder=tmp_path / "whole"))
    moments = random.Random(framework)
    seen = []
    checkpoint = None
    for _ in range(3 * BATCHES):
        SignalsAtRandom.countdown = moments.randint(1, 12)
        part = train(framework, job, "time-limit", resume=checkpoint, net=SignalsAtRandom)
        seen += part.seen
        if not part.recorder.runs[0].requeue:
            break
        checkpoint = part.checkpoints[part.recorder.runs[0].iteration]
    assert seen == whole.seen
    assert Counter(row for rows in seen if rows != "val" for row in rows) == dict.fromkeys(range(ROWS), 3)
    assert_same_weights(part, whole)
    assert "not exact" not in caplog.text
