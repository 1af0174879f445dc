import contextlib
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.outline import outline
from tests.support.plugins import Act
from tests.support.processes import run_python
from trainhooks import Hooks, hookimpl, replay
from trainhooks.testing import Recorder


@contextlib.contextmanager
def running(*plugins, **options):
    recorder = Recorder()
    with Hooks([*plugins, recorder], **options).loop() as loop:
        yield loop, recorder


class Answers:
    def __init__(self, *stages, times=1):
        self.stages, self.times = stages, times

    @hookimpl
    def on_metrics(self, run, stage):
        for _ in range(self.times * (stage in self.stages)):
            run.log_metrics({"answer": 1})


def test_what_a_plugin_emits_comes_after_the_current_event_with_its_counters():
    with running(Answers("train")) as (loop, recorder):
        for _ in loop.iterations([0]):
            loop.log_metrics({"loss": 2})
    assert recorder.trace()[2:5] == [
        "e1 i1 metrics train batch loss=2",
        "e1 i1 metrics system summary answer=1",
        "e1 i1 iteration_end",
    ]


@pytest.mark.parametrize("times", [1, 11])
def test_an_endless_echo_is_cut_off_with_one_warning(times, caplog):
    with running(Answers("train", "system", times=times)) as (loop, recorder):
        loop.log_metrics({"loss": 1})
        loop.log_metrics({"loss": 2})
    assert recorder.series("loss") == [(0, 1), (0, 2)]
    assert caplog.text.count("echo was cut off") == 1


def test_emitting_from_on_run_end_is_dropped_with_a_warning(caplog):
    class Late:
        @hookimpl
        def on_run_end(self, run):
            run.log_metrics({"late": 1})

    with running(Late()) as (_, recorder):
        pass
    assert recorder.trace() == ["e0 i0 run_start fit", "e0 i0 run_end completed"]
    assert "is dropped" in caplog.text


def test_what_is_emitted_in_on_run_start_follows_the_params():
    class Early:
        @hookimpl
        def on_run_start(self, run):
            run.log_params({"host": "a"})

    with running(Early(), params={"lr": 1}) as (loop, recorder):
        loop.log_params({"late": True})
    assert recorder.trace()[1:4] == ["e0 i0 params lr=1", "e0 i0 params host=a", "e0 i0 params late=True"]


def test_another_threads_metrics_are_delivered_on_the_training_thread_even_at_a_failure():
    threads = set()

    class Threads:
        @hookimpl
        def on_metrics(self):
            threads.add(threading.current_thread())

    with pytest.raises(ValueError), running(Threads()) as (loop, recorder):
        thread = threading.Thread(target=loop.run.log_metrics, args=({"power": 1},))
        thread.start()
        thread.join()
        raise ValueError
    assert (recorder.series("power", "system"), threads) == ([(0, 1)], {threading.current_thread()})


def test_a_break_counts_its_batch_and_leaving_the_epochs_is_a_stop():
    with running() as (loop, recorder):
        for epoch in loop.epochs(3):
            for _ in loop.iterations("abc"):
                break
            if epoch == 2:
                break
    assert outline(recorder) == "( [ 1 ] [ 2 ] stopped )"


def test_a_stop_takes_no_further_batch_from_the_data():
    data = iter("abc")
    with running(Act("iteration_end", 1)) as (loop, recorder):
        assert (list(loop.iterations(data)), list(loop.iterations(data))) == (["a"], [])
    assert (outline(recorder), next(data), loop.run.stop_reason) == (
        "( [ 1 ] stopped )",
        "b",
        "asked in iteration_end",
    )


def test_a_checkpoint_is_announced_once_it_exists(tmp_path, caplog):
    with running() as (loop, recorder):
        loop.log_checkpoint(tmp_path / "never")
        for batch in loop.iterations(range(3)):
            if batch == 0:
                loop.log_checkpoint(tmp_path / "slow")
            if batch == 1:
                (tmp_path / "slow").touch()
        loop.log_checkpoint("s3://bucket/remote")
    assert outline(recorder) == "( [ 1 2 save 3 ] save completed )"
    assert "never appeared" in caplog.text


def test_misuse_is_named():
    hooks = Hooks()
    with pytest.raises(RuntimeError, match="has not started"):
        hooks.loop().log_metrics({"x": 1})
    with pytest.raises(ValueError, match="The choices are: fit, test, validate"):
        hooks.loop("train")
    with hooks.loop() as loop:
        with pytest.raises(RuntimeError, match="already in a run"):
            hooks.loop().start()
        with pytest.raises(RuntimeError, match="needs an epoch"):
            loop.end_iteration()
        with pytest.raises(TypeError, match="must be a mapping"):
            loop.log_metrics(0.5)
    with pytest.raises(RuntimeError, match="has ended"):
        loop.start_epoch()
    with hooks.loop("test") as loop, pytest.raises(RuntimeError, match="only a run of kind 'fit'"):
        loop.start_epoch()


CALLS = {
    "epoch": lambda loop: loop.start_epoch(),
    "batch": lambda loop: (loop.log_metrics({"loss": 1}, scope="batch"), loop.end_iteration()),
    "validate": lambda loop: loop.log_metrics({"accuracy": 1}, "val"),
    "end epoch": lambda loop: loop.end_epoch(),
    "stop": lambda loop: loop.run.stop(),
    "fail": lambda loop: loop.end(error=ValueError()),
    "end": lambda loop: loop.end(),
}


@pytest.mark.slow
@settings(max_examples=80)
@given(st.lists(st.sampled_from([*CALLS, "epoch", "batch", "batch"]), max_size=15))
def test_no_order_of_calls_breaks_the_grammar(calls):
    with running(Answers("train", "val")) as (loop, recorder):
        for call in calls:
            with contextlib.suppress(RuntimeError):
                CALLS[call](loop)
    assert sum("run_end" in line for line in recorder.trace()) == 1


def test_each_call_of_iterations_is_an_epoch_even_after_a_break():
    with running() as (loop, recorder):
        for _ in range(2):
            for _ in loop.iterations("abc"):
                break
    assert outline(recorder) == "( [ 1 ] [ 2 ] completed )"


def test_a_measurement_before_the_step_does_not_end_the_batch():
    with running() as (loop, recorder):
        for _ in loop.iterations([0]):
            loop.log_metrics({"wait": 1}, "system")
            loop.log_metrics({"loss": 2})
    assert "e1 i1 metrics train batch loss=2" in recorder.trace()


def test_a_busy_thread_is_no_echo(caplog):
    class Sampler:
        @hookimpl
        def on_metrics(self, run, metrics):
            if metrics["n"] < 12:
                thread = threading.Thread(target=run.log_metrics, args=({"n": metrics["n"] + 1},))
                thread.start()
                thread.join()

    with running(Sampler()) as (loop, recorder):
        loop.log_metrics({"n": 0}, "system")
    assert (len(recorder.series("n", "system")), caplog.text) == (13, "")


def test_a_checkpoints_path_is_never_masked(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", tmp_path.name)
    with running() as (loop, recorder):
        loop.log_checkpoint(tmp_path)
    assert recorder.events[1].details["path"] == str(tmp_path)


def test_an_evaluation_ends_after_an_error_and_the_users_error_arrives():
    class Fails:
        critical = True

        @hookimpl
        def on_eval_end(self):
            raise OSError

    recorder = Recorder(live=True)
    with pytest.raises(MemoryError), Hooks([Fails(), recorder]).loop("test") as loop:
        loop.evaluation("outer").__enter__()
        with loop.evaluation("inner") as evaluation:
            evaluation.report_batch("batch", "output")
            raise MemoryError
    assert [line[6:] for line in recorder.trace()[1:-1]] == [
        "eval_start outer",
        "eval_start inner",
        "batch inner 1",
        "eval_end inner",
        "eval_end outer",
    ]


@pytest.mark.parametrize("hooks", [Hooks(), Hooks([Recorder()]), Hooks([Recorder()], log_every=5)])
def test_a_budget_of_iterations_trains_as_many_batches_whoever_listens(hooks):
    with hooks.loop() as loop:
        for batch in loop.iterations(range(1, 100)):
            loop.log_metrics({"loss": 1.0})
            if loop.run.iteration >= 7:
                assert batch == 7
                break


def test_another_thread_may_log_through_the_loop_but_no_stage_may_be_a_number():
    with running() as (loop, recorder):
        for _ in loop.iterations([0]):
            thread = threading.Thread(target=loop.log_metrics, args=({"heat": 1},))
            thread.start()
            thread.join()
            with pytest.raises(TypeError, match="stage must be a name"):
                loop.log_metrics({"loss": 1}, 0, "batch")
    assert recorder.trace()[2:4] == ["e1 i1 iteration_end", "e1 i1 metrics train summary heat=1"]


@pytest.mark.slow
def test_a_forked_child_neither_ends_nor_logs_into_its_parents_run(tmp_path):
    script = """
import os, sys
from trainhooks import Hooks
with Hooks(["journal"]).loop() as loop:
    for batch in loop.iterations(range(3)):
        if batch == 1 and not os.fork():
            loop.run.log_metrics({"child": 1})
            sys.exit()
        batch == 1 and os.wait()
"""
    assert "forked process" in run_python("-c", script, cwd=tmp_path).stderr
    replay(next(tmp_path.glob("journals/*.jsonl")), [recorder := Recorder()])
    assert (outline(recorder), recorder.series("child", "system")) == ("( [ 1 2 3 ] completed )", [])


def test_a_checkpoint_in_the_background_or_in_a_bucket_is_announced_once_it_is_there(tmp_path):
    store, done = pytest.importorskip("fsspec").filesystem("memory"), threading.Event()
    with running() as (loop, recorder):
        loop.log_checkpoint(tmp_path, written=done.is_set)
        loop.log_checkpoint(f"memory://{tmp_path.name}")
        for batch in loop.iterations([1, 2, 3]):
            if batch == 2:
                done.set()
        store.pipe(tmp_path.name, b"weights")
    store.rm(tmp_path.name)
    found = [
        (event.iteration, event.details["path"]) for event in recorder.events if event.name == "checkpoint"
    ]
    assert found == [(2, str(tmp_path)), (3, f"memory://{tmp_path.name}")]


def test_a_password_in_a_checkpoints_url_reaches_no_plugin():
    with Hooks([recorder := Recorder()]).loop() as loop:
        loop.log_checkpoint("store://me:swordfish@host/last.pt")
    (path,) = [event.details["path"] for event in recorder.events if event.name == "checkpoint"]
    assert path.endswith("@host/last.pt")
    assert "swordfish" not in path
