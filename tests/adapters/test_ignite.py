import io
import pickle

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver
from ignite.metrics import Accuracy, Average, ConfusionMatrix, RunningAverage

from tests.support.frameworks import Ignite, Job, Model, Monai
from tests.support.outline import outline
from tests.support.plugins import Counter
from trainhooks import ConfigError, Hooks
from trainhooks.adapters.ignite import IgniteAdapter
from trainhooks.testing import Recorder, check_adapter


def echo(engine, batch):
    return batch


def attached(step=echo, **options):
    recorder, engine = Recorder(), Engine(step)
    IgniteAdapter(Hooks([recorder], strict=True)).attach(engine, **options)
    return engine, recorder


def test_it_passes_check_adapter():
    def train(hooks, job):
        trainer, evaluator = Engine(lambda engine, batch: job.step(batch)), Engine(echo)
        evaluator.add_event_handler(Events.COMPLETED, lambda e: e.state.metrics.update(job.validate()))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        IgniteAdapter(hooks).attach(trainer, evaluators={"val": evaluator})
        trainer.run(job.batches, max_epochs=job.epochs)

    check_adapter(train)


@pytest.mark.parametrize("we_come_first", [True, False])
def test_metrics_and_evaluators_are_on_time_whoever_attaches_first(we_come_first):
    recorder, trainer, evaluators = Recorder(), Engine(echo), {"val": Engine(echo), "hard": Engine(echo)}

    def theirs():
        RunningAverage(output_transform=float, alpha=0.5, epoch_bound=False).attach(trainer, "smooth")
        Average().attach(trainer, "mean")
        for factor, evaluator in enumerate(evaluators.values(), 1):
            Average().attach(evaluator, "score")
            trainer.add_event_handler(
                Events.EPOCH_COMPLETED, lambda t, e, f: e.run([t.state.epoch * f]), evaluator, factor
            )

    steps = [lambda: IgniteAdapter(Hooks([recorder])).attach(trainer, evaluators), theirs]
    for step in steps if we_come_first else reversed(steps):
        step()
    trainer.run(iter([2.0, 4.0, 8.0, 16.0]), max_epochs=2, epoch_length=2)
    recorder.check()
    assert recorder.series("smooth") == [(1, 2), (2, 3), (3, 5.5), (4, 10.75)]
    assert recorder.series("mean") == [(2, 3), (4, 12)]
    assert recorder.series("score", "val") == [(2, 1), (4, 2)]
    assert recorder.series("score", "hard") == [(2, 2), (4, 4)]


def test_a_value_is_fresh_when_it_is_written_even_if_it_is_the_same():
    engine, recorder = attached()
    engine.state.metrics["old"] = 1.0
    metrics = engine.state.metrics
    engine.add_event_handler(
        Events.ITERATION_COMPLETED(every=2), lambda e: e.state.metrics.__setitem__("lr", 0.1)
    )
    engine.run([1.0] * 4)
    assert (recorder.series("lr"), recorder.series("old")) == ([(2, 0.1), (4, 0.1)], [])
    assert engine.state.metrics is metrics
    assert metrics == {"old": 1.0, "lr": 0.1}


def test_metrics_may_be_replaced_whole():
    def step(engine, batch):
        engine.state.metrics = {"lr": 0.1}

    engine, recorder = attached(step)
    engine.run([0] * 3)
    assert recorder.series("lr") == [(1, 0.1), (2, 0.1), (3, 0.1)]


def test_metrics_saved_in_mid_run_load_with_weights_only():
    engine, _ = attached()
    file = io.BytesIO()
    Average().attach(engine, "mean")
    engine.add_event_handler(Events.COMPLETED, lambda e: torch.save(e.state.metrics, file))
    engine.run([1.0, 3.0])
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {"mean": 2.0}


def test_ignites_own_trainer_and_evaluator(caplog):
    model, data = torch.nn.Linear(2, 2), [(torch.eye(2), torch.tensor([0, 1]))] * 2
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    trainer = create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy(), "confusion": ConfusionMatrix(2)})
    trainer.add_event_handler(Events.STARTED | Events.EPOCH_COMPLETED, lambda: evaluator.run(data))
    recorder = Recorder()
    IgniteAdapter(Hooks([recorder])).attach(trainer, {"val": evaluator})
    trainer.run(data)
    assert outline(recorder) == "( val [ 1 2 val ] completed )"
    assert recorder.series("loss")[-1] == (2, trainer.state.output)
    assert caplog.text.count("metric=confusion") == 1


def test_two_optimizers_give_one_iteration_and_both_losses():
    engine, recorder = attached(lambda engine, batch: {"g_loss": batch, "d_loss": -batch})
    engine.run([1.0, 2.0])
    assert (recorder.series("g_loss"), recorder.series("d_loss")) == ([(1, 1), (2, 2)], [(1, -1), (2, -2)])


def test_a_tuple_output_needs_a_transform(caplog):
    engine, recorder = attached()
    engine.run([("prediction", 0.5)] * 2)
    assert (recorder.series("loss"), caplog.text.count("output_transform")) == ([], 1)
    engine, recorder = attached(output_transform=lambda output: output[1])
    engine.run([("prediction", 0.5)])
    assert recorder.series("loss") == [(1, 0.5)]


@pytest.mark.parametrize(
    ("event", "act", "expected"),
    [
        (Events.ITERATION_COMPLETED(once=2), Engine.terminate_epoch, "( [ 1 2 ] [ 3 4 5 ] completed )"),
        (
            Events.ITERATION_COMPLETED(once=2),
            lambda e: e.terminate_epoch(True),
            "( [ 1 2 ] [ 3 4 5 ] completed )",
        ),
        (Events.ITERATION_COMPLETED(once=2), lambda e: e.terminate(True), "( [ 1 2 ] stopped )"),
        (Events.ITERATION_STARTED(once=2), Engine.terminate, "( [ 1 ] stopped )"),
        (Events.EPOCH_COMPLETED, Engine.terminate, "( [ 1 2 3 ] stopped )"),
        (Events.STARTED, Engine.terminate, "( stopped )"),
    ],
)
def test_each_way_to_stop(event, act, expected):
    engine, recorder = attached()
    engine.add_event_handler(event, lambda e: act(e))
    engine.run([1.0] * 3, max_epochs=2)
    assert outline(recorder) == expected


def test_interrupt_ends_a_run_and_the_next_goes_on():
    engine, recorder = attached()
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda e: e.interrupt())
    engine.run([1.0] * 3, max_epochs=2)
    engine.run([1.0] * 3, max_epochs=2)
    assert outline(recorder) == "( [ 1 2 interrupted ) ( [ 3 ] [ 4 5 6 ] completed )"
    assert recorder.runs[1].resumed


def reraise(engine, error):
    raise error


@pytest.mark.parametrize(
    ("handler", "where", "kind", "expected"),
    [
        (reraise, "step", ValueError, "( [ 1 2 3 val ] [ 4 failed )"),
        (reraise, "step", KeyboardInterrupt, "( [ 1 2 3 val ] [ 4 interrupted )"),
        (lambda e, _: None, "step", ValueError, "( [ 1 2 3 val ] [ 4 val ] completed )"),
        (lambda e, _: None, "step", KeyboardInterrupt, "( [ 1 2 3 val ] [ 4 interrupted )"),
        (lambda e, _: None, "validation", ValueError, "( [ 1 2 3 failed )"),
        (lambda e, _: e.terminate(), "step", ValueError, "( [ 1 2 3 val ] [ 4 val failed )"),
    ],
)
def test_the_users_own_exception_handler_works_as_without_us(handler, where, kind, expected, tmp_path):
    recorder, outcomes = Recorder(), []
    for hooks in (Hooks([recorder]), None):
        job, calls = Job(tmp_path, fail_in=where, error=kind()), []
        driver = Ignite(hooks, job)
        driver.native.add_event_handler(
            Events.EXCEPTION_RAISED, lambda e, error, calls=calls: calls.append(error)
        )
        driver.native.add_event_handler(Events.EXCEPTION_RAISED, handler)
        try:
            driver.train()
            outcomes.append((len(calls), job.losses, False))
        except kind as error:
            outcomes.append((len(calls), job.losses, error is job.error))
    assert outcomes[0] == outcomes[1]
    assert outline(recorder) == expected


def test_an_error_in_an_earlier_started_handler_is_a_failed_run():
    engine, recorder = attached()
    engine.add_event_handler(Events.STARTED, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run([1.0])
    assert outline(recorder) == "( failed )"


def test_on_checkpoint_names_the_newest_file_not_the_best(tmp_path):
    evaluator = Engine(echo)
    Average().attach(evaluator, "accuracy")
    engine, recorder = attached(evaluators={"val": evaluator})
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda e: evaluator.run([1 / e.state.epoch]))
    best = Checkpoint({"model": Model()}, DiskSaver(tmp_path), score_name="accuracy", n_saved=2)
    evaluator.add_event_handler(Events.COMPLETED, best)
    engine.run([1.0], max_epochs=3)
    assert outline(recorder) == "( [ 1 val save ] [ 2 val save ] [ 3 val ] completed )"
    paths = [event.details["path"] for event in recorder.events if event.name == "checkpoint"]
    assert paths == [str(tmp_path / f"model_accuracy={score}.pt") for score in ("1.0000", "0.5000")]


@pytest.mark.slow
def test_monais_own_handlers_save_validate_and_resume(tmp_path):
    from monai.handlers import CheckpointLoader, CheckpointSaver, ValidationHandler

    def train(epochs, *handlers):
        recorder, counter = Recorder(), Counter()
        driver = Monai(Hooks([recorder, counter]), Job(tmp_path, epochs=epochs, validate=None))
        ValidationHandler(1, driver.tester).attach(driver.native)
        for handler in handlers:
            handler(driver.to_save).attach(driver.native)
        driver.train()
        return recorder, counter

    first, _ = train(
        1, lambda state: CheckpointSaver(tmp_path, state, save_final=True, final_filename="last.pt")
    )
    assert outline(first) == "( [ 1 2 3 test ] save completed )"
    assert first.events[-2].details["path"] == str(tmp_path / "last.pt")
    second, counter = train(2, lambda state: CheckpointLoader(tmp_path / "last.pt", state))
    assert (outline(second), counter.count_at_start) == ("( [ 4 5 6 test ] completed )", 3)


def test_an_engine_that_nobody_else_holds_still_runs():
    recorder = Recorder()

    def make():
        engine = Engine(echo)
        IgniteAdapter(Hooks([recorder])).attach(engine)
        return engine

    assert make().run([1.0]).output == 1.0
    assert outline(recorder) == "( [ 1 ] completed )"


def test_an_attached_engine_pickles():
    engine = pickle.loads(pickle.dumps(attached()[0]))
    engine.run([1.0])
    assert outline(engine._trainhooks.hooks.plugin("Recorder")) == "( [ 1 ] completed )"


def test_evaluators_must_be_named_and_distinct():
    evaluator = Engine(echo)
    with pytest.raises(ConfigError, match="must map stage names"):
        attached(evaluators=[evaluator])
    with pytest.raises(ConfigError, match="given twice"):
        attached(evaluators={"val": evaluator, "test": evaluator})


@pytest.mark.parametrize(
    ("event", "act", "saved_on", "expected"),
    [
        (
            Events.ITERATION_COMPLETED,
            Engine.interrupt,
            Events.INTERRUPT,
            "( [ 1 2 save interrupted ) ( [ 3 ] completed )",
        ),
        (Events.ITERATION_STARTED, Engine.terminate, Events.TERMINATE, "( [ 1 save ] stopped )"),
        (
            Events.ITERATION_STARTED,
            Engine.terminate_epoch,
            Events.EPOCH_COMPLETED,
            "( [ 1 ] save completed )",
        ),
        (Events.ITERATION_STARTED, id, Events.ITERATION_STARTED(once=2), "( [ 1 save 2 3 ] completed )"),
    ],
)
def test_a_checkpoint_on_any_event_neither_hides_nor_invents_a_batch(
    event, act, saved_on, expected, tmp_path
):
    engine, recorder = attached()
    engine.add_event_handler(event(once=2), lambda e: act(e))
    engine.add_event_handler(saved_on, Checkpoint({"model": Model()}, DiskSaver(tmp_path)))
    for _ in range(expected.count("(")):
        engine.run([1.0] * 3)
    assert outline(recorder) == expected
    assert len(recorder.series("loss")) == recorder.events[-1].iteration


@pytest.mark.parametrize("same_hooks", [True, False])
def test_two_trainers_may_share_an_evaluator(same_hooks):
    evaluator, recorder = Engine(echo), Recorder()
    Average().attach(evaluator, "accuracy")
    hooks, trainers = Hooks([recorder]), [Engine(echo), Engine(echo)]
    IgniteAdapter(hooks).attach(trainers[0], {"val": evaluator})
    IgniteAdapter(hooks if same_hooks else Hooks()).attach(trainers[1], {"other": evaluator})
    trainers[0].add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([1.0]))
    trainers[0].run([1.0])
    assert outline(recorder) == "( [ 1 val ] completed )"


def test_a_handler_that_swallows_a_guards_error_does_not_save_the_run():
    recorder, engine = Recorder(), Engine(echo)
    IgniteAdapter(Hooks([recorder, "nan-guard"])).attach(engine)
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda e, error: None)
    engine.run([1.0, float("nan"), 1.0], max_epochs=2)
    assert (outline(recorder), engine.state.iteration) == ("( [ 1 ] failed )", 2)


def test_what_is_written_to_an_alias_of_the_metrics_is_kept():
    engine, _ = attached()
    alias = engine.state.metrics
    engine.add_event_handler(Events.COMPLETED, lambda: alias.update(lr=0.1))
    engine.run([1.0])
    assert engine.state.metrics == {"lr": 0.1}


def test_a_last_batch_of_one_row_does_not_make_predictions_a_metric():
    engine, recorder = attached(lambda engine, rows: {"loss": 1.0, "y_pred": torch.ones(rows)})
    engine.run([4, 1])
    assert (len(recorder.series("loss")), recorder.series("y_pred")) == (2, [])


def test_a_checkpoint_ahead_of_the_validation_does_not_end_the_epoch(tmp_path):
    evaluator = Engine(echo)
    Average().attach(evaluator, "accuracy")
    engine, recorder = attached(evaluators={"val": evaluator})
    engine.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint({"model": Model()}, DiskSaver(tmp_path)))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([1.0]))
    engine.run([1.0])
    assert outline(recorder) == "( [ 1 save val ] completed )"


@pytest.mark.slow
def test_a_monai_validation_handlers_evaluator_need_not_be_named(tmp_path):
    from monai.handlers import ValidationHandler

    def events(is_named):
        driver = Monai(None, Job(tmp_path, validate=None))
        ValidationHandler(1, driver.tester).attach(driver.native)
        recorder = Recorder()
        IgniteAdapter(Hooks([recorder])).attach(driver.native, {"val": driver.tester} if is_named else None)
        driver.train()
        return outline(recorder)

    assert events(False) == events(True)
    assert "val" in events(False)


def test_a_requested_checkpoint_with_nothing_to_save_it_is_warned_of(caplog):
    engine = Engine(lambda engine, batch: 1.0)
    IgniteAdapter(Hooks(["autosave"], options={"autosave": {"seconds": 1e-9}})).attach(engine)
    engine.run(range(4))
    assert caplog.text.count("pass checkpoint= to attach()") == 1


def test_a_checkpoint_does_not_put_a_running_average_into_the_loss_curve(tmp_path):
    engine, recorder = attached(lambda engine, batch: {"loss": batch})
    saver = Checkpoint({"engine": engine}, DiskSaver(tmp_path))
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), saver)
    RunningAverage(output_transform=lambda output: output["loss"]).attach(engine, "loss")
    engine.run([8.0, 4.0, 2.0, 1.0])
    assert recorder.series("loss") == [(1, 8.0), (2, 4.0), (3, 2.0), (4, 1.0)]
