import math

import pytest
import torch
from transformers import EarlyStoppingCallback, PrinterCallback, TrainerCallback

from tests.support.frameworks import Job, Transformers
from tests.support.outline import outline
from trainhooks import Hooks
from trainhooks.adapters.transformers import TransformersAdapter
from trainhooks.testing import Recorder, check_adapter

pytestmark = pytest.mark.slow


def build(folder, job=None, **options):
    recorder = Recorder()
    return Transformers(Hooks([recorder], strict=True), Job(folder, **job or {}), **options), recorder


def test_it_passes_check_adapter(tmp_path):
    def train(hooks, asked):
        job = Job(tmp_path, epochs=asked.epochs, values=tuple(map(float, asked.batches)))
        job.step = lambda weight, batch: weight.sum() * 0 + asked.step(batch)
        job.evaluate = lambda weight: asked.validate()["accuracy"]
        Transformers(hooks, job).train()

    check_adapter(train)


def test_a_mean_over_several_batches_is_a_summary(tmp_path):
    driver, recorder = build(tmp_path, logging_steps=2)
    driver.train()
    recorder.check()
    assert recorder.series("loss")[0] == (2, 6.5)
    assert {event.details["scope"] for event in recorder.events if event.name == "metrics"} == {"summary"}


def test_logging_by_epoch(tmp_path):
    driver, recorder = build(tmp_path, {"values": (2.0, 4.0)}, logging_strategy="epoch")
    driver.train()
    assert outline(recorder) == "( [ 1 2 val ] [ 3 4 val ] completed )"
    assert recorder.series("loss") == [(2, 6.5), (4, (0.25 + 3.0625) / 2)]


def test_a_nan_loss_is_not_reported_as_the_trainers_zero(tmp_path):
    driver, recorder = build(tmp_path, {"values": (2.0, math.nan), "epochs": 1})
    driver.train()
    assert driver.native.state.log_history[1]["loss"] == 0
    assert str(recorder.series("loss")) == "[(1, 4.0), (2, nan)]"


def test_several_validation_sets_become_stages(tmp_path):
    driver, recorder = build(tmp_path, {"epochs": 1})
    driver.native.eval_dataset = {"easy": [0.0], "very_hard": [0.0]}
    driver.train()
    driver.native.evaluate()
    driver.native.evaluate([0.0], metric_key_prefix="test")
    assert (
        outline(recorder)
        == "( [ 1 2 3 easy very_hard ] completed ) ( easy very_hard completed ) ( test completed )"
    )
    assert [run.kind for run in recorder.runs] == ["fit", "validate", "test"]


def test_an_evaluation_before_training(tmp_path):
    driver, recorder = build(tmp_path, {"epochs": 1}, eval_on_start=True)
    driver.train()
    assert outline(recorder) == "( val [ 1 2 3 val ] completed )"


def test_the_trainers_early_stopping_is_a_stop(tmp_path):
    best = {"metric_for_best_model": "accuracy", "greater_is_better": False, "load_best_model_at_end": True}
    driver, recorder = build(tmp_path, {"epochs": 5, "save": "epoch"}, **best)
    driver.native.add_callback(EarlyStoppingCallback(1))
    driver.train()
    assert outline(recorder) == "( [ 1 2 3 val ] save [ 4 5 6 val ] save stopped )"


def test_what_a_step_logs_belongs_to_its_batch(tmp_path):
    driver, recorder = build(tmp_path, {"epochs": 1})
    driver.job.step = lambda weight, batch: driver.native.log({"seen": batch.item()}) or torch.sum(weight * 0)
    driver.train()
    recorder.check()
    assert recorder.series("seen") == [(1, 2), (2, 4), (3, 6)]


def test_the_arguments_come_as_params_without_the_token(tmp_path):
    driver, recorder = build(tmp_path, hub_token="not-for-logs")
    driver.train()
    params = recorder.events[1].details["params"]
    assert (params["learning_rate"], params["hub_token"]) == (0.25, "***")


def test_resume_from_the_last_checkpoint(tmp_path):
    build(tmp_path, {"epochs": 1, "save": "epoch"})[0].train()
    driver, recorder = build(tmp_path, restore_callback_states_from_checkpoint=True)
    driver.native.train(resume_from_checkpoint=True)
    assert outline(recorder) == "( [ 4 5 6 val ] completed )"


def test_callbacks_may_evaluate_predict_and_log(tmp_path):
    driver, recorder = build(tmp_path, {"epochs": 1})
    trainer = driver.native

    class Busy(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                trainer.evaluate([0.0], metric_key_prefix="probe")

        def on_evaluate(self, args, state, control, metrics, **kwargs):
            if "eval_loss" in metrics:
                trainer.predict([0.0])
                trainer.log({"eval_bleu": 0.5})

    trainer.add_callback(Busy())
    driver.train()
    assert outline(recorder) == "( [ 1 2 probe 3 test val ] completed )"
    assert (recorder.series("bleu", "val"), recorder.series("accuracy", "val")) == ([(3, 0.5)], [(3, 4.25)])


def test_a_training_step_that_was_wrapped_before_attach_is_called_and_reported(tmp_path):
    driver, recorder, calls = Transformers(None, Job(tmp_path, epochs=1)), Recorder(), []
    trainer, inner = driver.native, driver.native.training_step
    trainer.training_step = wrapper = lambda *args: calls.append(1) or inner(*args)
    adapter = TransformersAdapter(Hooks([recorder]))
    adapter.attach(trainer)
    driver.train()
    adapter.detach(trainer)
    assert (outline(recorder), len(calls), trainer.training_step) == (
        "( [ 1 2 3 val ] completed )",
        3,
        wrapper,
    )


def test_running_out_of_memory_keeps_the_epochs_and_reports_the_batch_size_found(tmp_path):
    options = {"auto_find_batch_size": True, "per_device_train_batch_size": 2}
    driver, recorder = build(tmp_path, {"validate": None}, **options)
    step = driver.job.step

    def limited(weight, batch):
        if len(batch) > 1:
            raise RuntimeError("CUDA out of memory.")
        return step(weight, batch)

    driver.job.step = limited
    driver.train()
    params = {
        name: value for event in recorder.events for name, value in event.details.get("params", {}).items()
    }
    assert (outline(recorder), params["found_batch_size"]) == ("( [ 1 2 3 ] [ 4 5 6 ] completed )", 1)
    assert recorder.runs[0].epoch == 2


def test_the_state_is_saved_where_sharded_weights_have_made_no_folder_yet(tmp_path):
    driver = Transformers(None, Job(tmp_path, epochs=1, save="epoch"))
    driver.native.save_model = lambda *args, **kwargs: None
    TransformersAdapter(Hooks()).attach(driver.native)
    driver.train()
    assert (tmp_path / "checkpoint-3/trainhooks.pt").exists()


def test_a_metric_that_a_subclass_adds_in_log_is_reported_and_the_closing_totals_are_not(tmp_path):
    driver, recorder = build(tmp_path)

    class WithReward(type(driver.native)):
        def log(self, logs, *args, **kwargs):
            super().log({**logs, "eval_reward": 2.0} if "eval_loss" in logs else logs, *args, **kwargs)

    driver.native.__class__ = WithReward
    driver.native.add_callback(PrinterCallback)  # it takes a total out of the logs
    driver.train()
    assert recorder.series("reward", stage="val") == [(3, 2.0), (6, 2.0)]
    assert recorder.series("train_loss") == recorder.series("train_runtime") == []
