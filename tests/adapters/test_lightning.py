import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
import torchmetrics
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from tests.support.frameworks import Job, Lightning, LightningSteps, PytorchLightning, optimizer_for
from tests.support.outline import outline
from tests.support.plugins import Act, Counter
from tests.support.versions import needs
from trainhooks import Hooks
from trainhooks.testing import Recorder, check_adapter

FULL_RUN = "( [ 1 2 3 val ] [ 4 5 6 val ] completed )"


@pytest.fixture(params=[Lightning, pytest.param(PytorchLightning, marks=pytest.mark.slow)])
def build(request, tmp_path):
    def build(steps=LightningSteps, *plugins, job=None, log_every=1, **options):
        recorder = Recorder()
        hooks = Hooks([recorder, *plugins], strict=True, log_every=log_every)
        return request.param(hooks, Job(tmp_path, **job or {}), steps, **options), recorder

    return build


@pytest.mark.slow
def test_it_passes_check_adapter(build, keep_sigint):
    def train(hooks, job):
        class Steps(LightningSteps):
            def training_step(self, batch):
                return self.weight.sum() * 0 + job.step(batch)

            def validation_step(self, batch):
                self.log_dict(job.validate(), batch_size=1)

        template = build()[0]
        driver = type(template)(hooks, template.job, Steps, num_sanity_val_steps=0)
        driver.native.fit(driver.model, DataLoader(job.batches), DataLoader([0]))

    check_adapter(train)


class EveryForm(LightningSteps):
    def __init__(self, job):
        super().__init__(job)
        self.total = torchmetrics.SumMetric()

    def training_step(self, batch):
        value = batch.sum() * (self.current_epoch + 1)
        self.total(value)
        self.log("step", value)
        self.log("epoch", value, on_step=False, on_epoch=True, batch_size=1)
        self.log("both", value, on_epoch=True, batch_size=1)
        self.log("largest", value, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("bar_only", value, logger=False, prog_bar=True)
        self.log("total", self.total, on_step=False, on_epoch=True)
        self.log_dict({"constant": 1.0})
        if batch.item() == 2:
            self.log("sometimes", value)
        return {"loss": super().training_step(batch), "prediction": batch}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("after_batch", float(batch_idx))

    def on_train_epoch_end(self):
        self.log("after_epoch", float(self.current_epoch))

    def validation_step(self, batch):
        self.log("each", float(self.current_epoch), on_step=True, on_epoch=False)
        if self.current_epoch == 0:
            self.log("first_only", 7.0, batch_size=1)

    def on_validation_epoch_end(self):
        self.log("accuracy", float(self.current_epoch))


@pytest.mark.parametrize(
    "options", [{}, {"logger": True, "enable_progress_bar": True, "job": {"save": "epoch"}}]
)
def test_self_log_in_all_its_forms_gives_each_value_once_and_on_time(build, options):
    driver, recorder = build(EveryForm, **options)
    driver.train()
    assert outline(recorder).replace(" save", "") == FULL_RUN
    steps = [(1, 2), (2, 4), (3, 6), (4, 4), (5, 8), (6, 12)]
    expected = {
        ("train", "loss"): list(enumerate(driver.job.losses, 1)),
        ("train", "step"): steps,
        ("train", "both_step"): steps,
        ("train", "bar_only"): steps,
        ("train", "constant"): [(n, 1) for n in range(1, 7)],
        ("train", "sometimes"): [(1, 2), (4, 4)],
        ("train", "after_batch"): [(n + 1, n % 3) for n in range(6)],
        ("train", "epoch"): [(3, 4), (6, 8)],
        ("train", "both_epoch"): [(3, 4), (6, 8)],
        ("train", "largest"): [(3, 6), (6, 12)],
        ("train", "total"): [(3, 12), (6, 24)],
        ("train", "after_epoch"): [(3, 0), (6, 1)],
        ("val", "each"): [(3, 0), (6, 1)],
        ("val", "first_only"): [(3, 7)],
        ("val", "accuracy"): [(3, 0), (6, 1)],
    }
    deliveries = [event.details for event in recorder.events if event.name == "metrics"]
    found = {(details["stage"], name) for details in deliveries for name in details["metrics"]}
    assert {(stage, name): recorder.series(name, stage) for stage, name in found} == expected


def test_a_value_from_a_thinned_batch_does_not_come_late(build):
    driver, recorder = build(EveryForm, log_every=2)
    driver.train()
    assert recorder.series("sometimes") == [(4, 4)]


def test_several_validation_sets(build):
    class Steps(LightningSteps):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("score", batch.float().sum() + self.current_epoch, batch_size=1)

    driver, recorder = build(Steps)
    driver.native.fit(driver.model, driver.job.loader(), [DataLoader([10]), DataLoader([20, 40])])
    assert recorder.series("score/dataloader_idx_0", "val") == [(3, 10), (6, 11)]
    assert recorder.series("score/dataloader_idx_1", "val") == [(3, 30), (6, 31)]


def test_manual_optimisation_with_two_optimizers_counts_batches(build):
    class Steps(LightningSteps):
        automatic_optimization = False

        def training_step(self, batch):
            loss = super().training_step(batch)
            self.manual_backward(loss)
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            return loss

        def configure_optimizers(self):
            return [optimizer_for(self), optimizer_for(self)]

    driver, recorder = build(Steps)
    driver.train()
    assert (outline(recorder), driver.native.global_step) == (FULL_RUN, 12)
    assert recorder.series("loss") == list(enumerate(driver.job.losses, 1))


def test_skipped_batches(build):
    class Steps(LightningSteps):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

        def training_step(self, batch):
            return super().training_step(batch) if batch.item() == 2 else None

    driver, recorder = build(Steps, job={"validate": None})
    driver.train()
    assert outline(recorder) == "( [ 1 2 ] [ 3 4 ] completed )"
    assert [iteration for iteration, _ in recorder.series("loss")] == [1, 3]


def test_a_stop_overrides_the_minimums_and_puts_them_back(build):
    driver, recorder = build(
        LightningSteps, Act("iteration_end", 2), job={"validate": None}, min_epochs=2, min_steps=5
    )
    driver.train()
    assert outline(recorder) == "( [ 1 2 ] stopped )"
    assert (driver.native.min_epochs, driver.native.min_steps) == (2, 5)


def test_a_fit_after_a_test_of_a_checkpoint_starts_afresh(build, tmp_path):
    build(job={"save": "epoch", "epochs": 1})[0].train()
    driver, recorder = build()
    driver.native.test(driver.model, DataLoader([0]), ckpt_path=next(tmp_path.glob("*.ckpt")), verbose=False)
    driver.train()
    assert (outline(recorder), recorder.runs[1].resumed) == (f"( test completed ) {FULL_RUN}", False)


def test_a_resume_under_max_steps_does_not_repeat_the_saved_epoch(build, tmp_path):
    build(job={"save": "epoch", "epochs": -1, "batch_limit": 3})[0].train()
    driver, recorder = build(job={"epochs": -1, "batch_limit": 6})
    driver.train(next(tmp_path.glob("*.ckpt")))
    assert outline(recorder) == "( [ 4 5 6 val ] completed )"


def test_a_test_of_a_checkpoint_carries_its_counters(build, tmp_path):
    build(job={"save": "epoch", "epochs": 1})[0].train()
    driver, recorder = build()
    driver.native.test(driver.model, DataLoader([0]), ckpt_path=next(tmp_path.glob("*.ckpt")), verbose=False)
    assert recorder.series("accuracy", "test") == [(3, 4.25)]


def test_lightnings_early_stopping_is_a_stop(build):
    driver, recorder = build(job={"epochs": 5})
    driver.native.callbacks.append(driver.pl.callbacks.EarlyStopping("accuracy", mode="min", patience=1))
    driver.train()
    assert outline(recorder) == FULL_RUN.replace("completed", "stopped")


def test_sigterm_is_an_interrupt(build):
    class Steps(LightningSteps):
        def on_train_batch_end(self, *args):
            os.kill(os.getpid(), signal.SIGTERM)

    driver, recorder = build(Steps)
    with pytest.raises(SystemExit):
        driver.train()
    assert outline(recorder) == "( [ 1 interrupted )"


def test_failures_before_training_are_failed_runs(build):
    class NoOptimizer(LightningSteps):
        def configure_optimizers(self):
            raise LookupError

    class BadSanityCheck(LightningSteps):
        def validation_step(self, batch):
            raise LookupError

    for steps in (NoOptimizer, BadSanityCheck):
        driver, recorder = build(steps)
        with pytest.raises(LookupError):
            driver.train()
        assert outline(recorder) == "( failed )"


def test_the_users_exception_callback_still_hears_and_can_save(build, tmp_path):
    driver, recorder = build(LightningSteps, Counter(), job={"fail_in": "step", "error": ValueError()})
    driver.native.callbacks.append(driver.pl.callbacks.OnExceptionCheckpoint(tmp_path, "crash"))
    with pytest.raises(ValueError):
        driver.train()
    assert outline(recorder) == "( [ 1 2 3 val ] [ 4 failed )"
    counter = Counter()
    driver, recorder = build(LightningSteps, counter)
    driver.train(tmp_path / "crash.ckpt")
    assert (outline(recorder), counter.count_at_start) == ("( [ 5 6 val ] completed )", 4)


@pytest.mark.parametrize("as_callback", [False, True])
@pytest.mark.slow
@needs("lightning", "2.6", "the Tuner leaves the loops changed")
def test_tuner_trials_are_not_training(build, as_callback):
    class Steps(LightningSteps):
        lr, batch_size = 0.25, 1

        def train_dataloader(self):
            return DataLoader([2.0, 4.0, 6.0], batch_size=1)

    driver, recorder = build(Steps, job={"validate": None})
    if as_callback:
        driver.native.callbacks.append(
            driver.pl.callbacks.LearningRateFinder(num_training_steps=5, update_attr=False)
        )
    else:
        tuner = driver.pl.tuner.Tuner(driver.native)
        tuner.lr_find(driver.model, num_training=5, update_attr=False)
        tuner.scale_batch_size(driver.model, max_trials=1)
        assert recorder.events == []
    driver.native.fit(driver.model)
    assert outline(recorder) == "( [ 1 2 3 ] [ 4 5 6 ] completed )"
    assert not recorder.runs[0].resumed


def test_validate_is_a_run_and_predict_is_none(build):
    class Steps(LightningSteps):
        def predict_step(self, batch):
            return batch

    driver, recorder = build(Steps)
    driver.native.validate(driver.model, DataLoader([0]), verbose=False)
    driver.native.predict(driver.model, DataLoader([0]))
    assert (outline(recorder), recorder.runs[0].kind) == ("( val completed )", "validate")


def test_a_fit_with_nothing_left_to_do_is_still_a_run(build):
    driver, recorder = build()
    driver.train()
    driver.train()
    assert outline(recorder) == f"{FULL_RUN} ( completed )"


def test_hyperparameters_come_with_the_params(build):
    driver, recorder = build()
    driver.model.save_hyperparameters({"width": 8, "api_key": "sk-12345678", "optimizer": {"lr": 0.1}})
    driver.train()
    assert recorder.events[1].details["params"] == {"width": 8, "api_key": "***", "optimizer/lr": 0.1}


def test_a_callback_that_saves_before_ours_gets_agreeing_state(build, tmp_path):
    driver, recorder = build(LightningSteps, Counter())

    class Save(driver.pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 2:
                trainer.save_checkpoint(tmp_path / "early.ckpt")

    driver.native.callbacks.insert(0, Save())
    driver.train()
    assert outline(recorder) == "( [ 1 2 save 3 val ] [ 4 5 6 val ] completed )"
    state = torch.load(tmp_path / "early.ckpt", weights_only=True)["trainhooks"]
    assert (state["progress"]["iteration"], state["plugins"]["Counter"]) == (2, {"count": 2})


def test_a_checkpoint_written_in_the_background_is_announced_once_it_exists(build):
    may_write, pool, writes = Event(), ThreadPoolExecutor(1), []

    class Steps(LightningSteps):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 4:
                may_write.set()
                writes[0].result()

    driver, recorder = build(Steps, job={"save": 3, "validate": None, "batch_limit": 5})
    io = driver.native.strategy.checkpoint_io
    save = io.save_checkpoint
    io.save_checkpoint = lambda *a, **k: writes.append(
        pool.submit(lambda: may_write.wait(60) and save(*a, **k))
    )
    with pool:
        driver.train()
    assert outline(recorder).startswith("( [ 1 2 3 ] [ 4 ")
    assert outline(recorder).count("save") == 1


class PicklesItsTrainer(LightningSteps, LightningModule):
    def on_train_epoch_start(self):  # as a data loader's spawned worker may
        self.copied = pickle.loads(pickle.dumps(self.trainer))


def test_the_trainer_pickles_between_runs_and_in_one(tmp_path):
    driver = Lightning(Hooks([Recorder()]), Job(tmp_path, epochs=1), PicklesItsTrainer)
    assert pickle.loads(pickle.dumps(driver.native)).callbacks[0].hooks.plugin("Recorder").events == []
    driver.train()
    assert driver.model.copied.max_epochs == 1


def test_the_adapter_given_as_a_callback_says_what_to_write(build):
    driver, _ = build()
    driver.native.callbacks.append(driver.adapter)
    with pytest.raises(AttributeError, match=r"write LightningAdapter\(hooks\).attach"):
        driver.train()


def test_manual_optimization_with_two_optimizers_announces_gradients_before_they_are_clipped(tmp_path):
    class Manual(LightningSteps):
        def __init__(self, job):
            super().__init__(job)
            self.automatic_optimization, self.other = False, torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            first, second = self.optimizers()
            self.zero_grad()
            self.manual_backward(3 * self.weight.sum() + 4 * self.other.sum())
            self.clip_gradients(first, 0.1, "norm")
            first.step()
            driver.adapter.gradients_ready(second)
            torch.nn.utils.clip_grad_norm_(self.other, 0.1)
            second.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([one]) for one in (self.weight, self.other)]

    recorder = Recorder()
    driver = Lightning(Hooks(["grad-norm", recorder]), Job(tmp_path, epochs=1), Manual)
    driver.train()
    assert recorder.series("grad_norm", "system") == [(1, 3), (2, 3), (3, 3)]
    assert (recorder.series("grad_norm_2", "system")[-1], recorder.runs[0].step) == ((3, 4), 3)


def test_a_checkpoint_that_replaces_another_in_the_background_is_announced_when_it_is_written(tmp_path):
    from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

    may_write, path, recorder = Event(), tmp_path / "same.ckpt", Recorder()
    path.write_bytes(b"an earlier one")

    class Held(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            may_write.wait(60)
            super().save_checkpoint(*args, **kwargs)

    class Saves(LightningSteps):
        def on_train_batch_start(self, batch, index):
            if index == 1:
                self.trainer.save_checkpoint(path)

        def on_train_end(self):
            may_write.set()

    job = Job(tmp_path, epochs=1, validate=None)
    Lightning(Hooks([recorder]), job, Saves, plugins=[AsyncCheckpointIO(Held())]).train()
    assert outline(recorder) == "( [ 1 2 3 ] save completed )"
