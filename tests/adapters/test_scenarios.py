"""One table of scenarios, run against every adapter with the real frameworks."""

import gc
import os
import weakref
from typing import NamedTuple

import pytest

from tests.support.frameworks import DRIVERS, Job
from tests.support.outline import outline
from tests.support.plugins import Act, Counter
from trainhooks import ConfigError, Hooks, hookimpl
from trainhooks.testing import Recorder

LIGHTNING = ("lightning", "pytorch_lightning")
ADAPTERS = [name for name in DRIVERS if name != "loop"]
FULL_RUN = "( [ 1 2 3 val ] [ 4 5 6 val ] completed )"


class Scenario(NamedTuple):
    job: dict
    expected: str
    stop: tuple | None = None
    # Where a framework does other work, or (None) has no such feature.
    except_in: dict = {}  # noqa: RUF012


FOUR = (2.0, 4.0, 6.0, 8.0)
SCENARIOS = {
    "plain": Scenario({}, FULL_RUN),
    "accumulation": Scenario({"accumulate": 3}, FULL_RUN, except_in={"monai": None}),
    "unknown length": Scenario({"sized": False}, FULL_RUN, except_in={"monai": None}),
    "step limit in mid-epoch": Scenario(
        {"batch_limit": 4, "validate": None}, "( [ 1 2 3 ] [ 4 ] completed )", except_in={"monai": None}
    ),
    "validation in mid-epoch": Scenario(
        {"values": FOUR, "validate": 2}, "( [ 1 2 val 3 4 val ] [ 5 6 val 7 8 val ] completed )"
    ),
    "checkpoint at epoch end": Scenario(
        {"save": "epoch"}, "( [ 1 2 3 val ] save [ 4 5 6 val ] save completed )"
    ),
    "checkpoint in mid-epoch": Scenario(
        {"save": 2, "validate": None}, "( [ 1 2 save 3 ] [ 4 save 5 6 save ] completed )"
    ),
    "the framework's own stop": Scenario(
        {"stop_natively_at": 4, "validate": None}, "( [ 1 2 3 ] [ 4 ] stopped )"
    ),
    "stop in on_run_start": Scenario({}, "( stopped )", ("run_start", 0)),
    "stop in on_params": Scenario({}, "( stopped )", ("params", 0)),
    "stop in on_epoch_start": Scenario({}, "( [ 1 2 3 val ] [ ] stopped )", ("epoch_start", 3)),
    "stop in a batch's on_metrics": Scenario({"validate": None}, "( [ 1 2 ] stopped )", ("train", 2)),
    "stop in on_iteration_end": Scenario({}, "( [ 1 2 ] stopped )", ("iteration_end", 2)),
    "stop on an epoch's last batch": Scenario({}, "( [ 1 2 3 val ] stopped )", ("iteration_end", 3)),
    "stop between accumulated batches": Scenario(
        {"accumulate": 3, "validate": None},
        "( [ 1 2 3 ] [ 4 5 6 ] stopped )",
        ("iteration_end", 4),
        {"monai": None},
    ),
    "stop in a validation's on_metrics": Scenario({}, "( [ 1 2 3 val ] stopped )", ("val", 3)),
    "stop in a mid-epoch validation": Scenario({"validate": 2}, "( [ 1 2 val ] stopped )", ("val", 2)),
    "stop in on_checkpoint": Scenario(
        {"save": 2, "validate": None}, "( [ 1 2 save ] stopped )", ("checkpoint", 2)
    ),
    "stop in on_epoch_end": Scenario({}, "( [ 1 2 3 val ] stopped )", ("epoch_end", 3)),
}


@pytest.mark.parametrize(
    ("framework", "name"),
    [(f, name) for name, s in SCENARIOS.items() for f in DRIVERS if s.except_in.get(f, s.expected)],
)
def test_scenario(framework, name, tmp_path):
    scenario, recorder = SCENARIOS[name], Recorder()
    job = Job(tmp_path, **scenario.job)
    hooks = Hooks([recorder, Act(*scenario.stop or ("never", 0))], params={"lr": 0.25}, strict=True)
    DRIVERS[framework](hooks, job).train()

    assert outline(recorder) == scenario.except_in.get(framework, scenario.expected)
    assert recorder.events[-1].iteration == len(job.losses), "a batch ran that nobody heard of"
    expected = list(enumerate(job.losses, 1))
    if framework == "transformers" and job.accumulate > 1:  # it offers only the mean of each optimizer step
        expected = [
            (n, pytest.approx(sum(job.losses[n - 3 : n]) / 3)) for n in range(3, len(job.losses) + 1, 3)
        ]
    assert recorder.series("loss") == expected
    assert all(
        os.path.exists(event.details["path"]) for event in recorder.events if event.name == "checkpoint"
    )


@pytest.mark.parametrize("framework", [name for name in DRIVERS if name != "transformers"])
def test_the_same_job_gives_the_trace_written_by_hand(framework, tmp_path):
    recorder = Recorder()
    DRIVERS[framework](Hooks([recorder], params={"lr": 0.25}), Job(tmp_path)).train()
    assert recorder.trace() == [
        "e0 i0 run_start fit",
        "e0 i0 params lr=0.25",
        "e1 i0 epoch_start",
        "e1 i1 metrics train batch loss=4",
        "e1 i1 iteration_end",
        "e1 i2 metrics train batch loss=9",
        "e1 i2 iteration_end",
        "e1 i3 metrics train batch loss=12.25",
        "e1 i3 iteration_end",
        "e1 i3 metrics val summary accuracy=4.25",
        "e1 i3 epoch_end",
        "e2 i3 epoch_start",
        "e2 i4 metrics train batch loss=5.0625",
        "e2 i4 iteration_end",
        "e2 i5 metrics train batch loss=0.765625",
        "e2 i5 iteration_end",
        "e2 i6 metrics train batch loss=5.94141",
        "e2 i6 iteration_end",
        "e2 i6 metrics val summary accuracy=4.78125",
        "e2 i6 epoch_end",
        "e2 i6 run_end completed",
    ]


FAILURES = {
    "step": "( [ 1 2 3 val ] [ 4",
    "data": "( [ 1 2 3 val ] [ 4",
    "validation": "( [ 1 2 3",
    "first batch": "( [",
}


@pytest.mark.parametrize("kind", [ArithmeticError, KeyboardInterrupt])
@pytest.mark.parametrize("where", FAILURES)
@pytest.mark.parametrize("framework", DRIVERS)
@pytest.mark.slow
def test_an_exception_ends_the_run_once_and_arrives_unchanged(framework, where, kind, tmp_path, keep_sigint):
    recorder, error = Recorder(), kind("the user's")
    job = Job(tmp_path, fail_in=where, error=error)
    fails_to_clean_up = [Act("run_end", n, error=OSError("disk full"), critical=True) for n in (0, 3, 4)]
    with pytest.raises((kind, SystemExit)) as caught:
        DRIVERS[framework](Hooks([*fails_to_clean_up, recorder]), job).train()

    exits_on_ctrl_c = framework in LIGHTNING and kind is KeyboardInterrupt
    assert (caught.value.__context__ if exits_on_ctrl_c else caught.value) is error
    reached = FAILURES[where]
    if (framework, where) == ("transformers", "data"):  # its loader reads one batch ahead
        reached = reached.removesuffix(" 4")
    assert outline(recorder) == f"{reached} {'failed' if kind is ArithmeticError else 'interrupted'} )"
    assert recorder.events[-1].details["error"] == f"{kind.__name__}: the user's"


@pytest.mark.parametrize("framework", DRIVERS)
def test_a_critical_plugins_error_fails_training(framework, tmp_path):
    recorder, job = Recorder(), Job(tmp_path)
    hooks = Hooks([Act("iteration_end", 2, error=LookupError("vital"), critical=True), recorder])
    with pytest.raises(LookupError, match="vital"):
        DRIVERS[framework](hooks, job).train()
    assert outline(recorder) == "( [ 1 2 failed )"
    assert len(job.losses) == 2


@pytest.mark.parametrize("framework", DRIVERS)
def test_a_plugin_that_cannot_start_fails_the_run_before_any_batch(framework, tmp_path):
    earlier, later, job = Recorder(), Recorder(), Job(tmp_path)
    with pytest.raises(OSError, match="no disk"):
        DRIVERS[framework](
            Hooks([earlier, Act("run_start", 0, error=OSError("no disk")), later]), job
        ).train()
    assert (outline(earlier), later.events, job.losses) == ("( failed )", [], [])


@pytest.mark.parametrize("framework", DRIVERS)
def test_a_plugin_that_always_raises_disturbs_nothing(framework, tmp_path, caplog):
    recorder = Recorder()
    broken = [Act("iteration_end", n, error=ValueError("broken")) for n in range(1, 7)]
    driver = DRIVERS[framework](Hooks([*broken, recorder]), Job(tmp_path))
    driver.train()
    assert outline(recorder) == FULL_RUN
    assert driver.model.weight.item() == 4.78125
    assert caplog.text.count("plugin summary") == 6


@pytest.mark.parametrize("framework", DRIVERS)
def test_a_test_after_training_carries_its_counters(framework, tmp_path):
    recorder = Recorder()
    driver = DRIVERS[framework](Hooks([recorder]), Job(tmp_path))
    driver.train()
    driver.test()
    assert outline(recorder) == f"{FULL_RUN} ( test completed )"
    assert recorder.series("accuracy", "test") == [(6, 4.78125)]
    assert recorder.series("accuracy", "val") == [(3, 4.25), (6, 4.78125)]
    assert [(run.kind, run.resumed) for run in recorder.runs] == [("fit", False), ("test", False)]
    assert recorder.runs[0].id != recorder.runs[1].id


@pytest.mark.parametrize("framework", DRIVERS)
def test_a_second_run_on_the_same_object(framework, tmp_path):
    recorder = Recorder()
    driver = DRIVERS[framework](Hooks([recorder]), Job(tmp_path))
    driver.train()
    if framework in LIGHTNING:  # it goes on where the others start over
        driver.native.fit_loop.max_epochs = 3
    driver.train()
    second = "( [ 7 8 9 val ] completed )" if framework in LIGHTNING else FULL_RUN
    assert outline(recorder) == f"{FULL_RUN} {second}"
    assert recorder.runs[1].resumed == (framework in LIGHTNING)


@pytest.mark.parametrize("framework", DRIVERS)
def test_log_every_thins_batch_metrics_only(framework, tmp_path):
    recorder = Recorder()
    DRIVERS[framework](Hooks([recorder], log_every=4), Job(tmp_path)).train()
    assert outline(recorder) == FULL_RUN
    assert recorder.series("loss") == [(4, 5.0625)]


@pytest.mark.parametrize("framework", ADAPTERS)
def test_training_is_the_same_with_and_without_the_adapter(framework, tmp_path):
    outcomes = []
    for name, hooks in (("with", Hooks([Recorder()])), ("without", None)):
        job = Job(tmp_path / name, save="epoch")
        driver = DRIVERS[framework](hooks, job)
        driver.train()
        files = sorted(str(path.relative_to(job.folder)) for path in job.folder.rglob("*"))
        outcomes.append((job.losses, driver.model.weight.item(), [f for f in files if "trainhooks" not in f]))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][2]


@pytest.mark.parametrize("framework", ADAPTERS)
@pytest.mark.slow
def test_attaching_twice_changes_nothing_and_detach_undoes_it(framework, tmp_path):
    recorder = Recorder()
    hooks = Hooks([recorder])
    driver = DRIVERS[framework](hooks, Job(tmp_path))
    driver.adapter.attach(driver.native)
    type(driver.adapter)(hooks).attach(driver.native)
    with pytest.raises(ConfigError, match="other hooks are already attached"):
        type(driver.adapter)(Hooks()).attach(driver.native)
    driver.train()
    assert outline(recorder) == FULL_RUN
    assert recorder.runs[0].native is driver.native

    driver.adapter.detach(driver.native)
    driver.train()
    driver.test()
    assert outline(recorder) == FULL_RUN
    untouched = DRIVERS[framework](None, Job(tmp_path))
    untouched.train()
    untouched.test()
    assert type(driver.native) is type(untouched.native)
    assert vars(driver.native).keys() == vars(untouched.native).keys()


@pytest.mark.parametrize("framework", ADAPTERS)
def test_an_adapter_names_what_it_takes(framework, tmp_path):
    adapter = DRIVERS[framework](Hooks(), Job(tmp_path)).adapter
    with pytest.raises(ConfigError, match=r"takes .* not str"):
        adapter.attach("trainer")
    with pytest.raises(ConfigError, match="takes a Hooks, not list"):
        type(adapter)([])


@pytest.mark.parametrize("framework", ADAPTERS)
@pytest.mark.slow
def test_attaching_makes_no_reference_cycle(framework, tmp_path):
    def freed(hooks, *, collect):
        driver = DRIVERS[framework](hooks, Job(tmp_path))
        driver.train()
        watched = [weakref.ref(driver.native), weakref.ref(driver.model)]
        del driver
        if collect:
            gc.collect()
        return [reference() is None for reference in watched]

    hooks = Hooks([Recorder()])
    gc.disable()
    try:
        freed(None, collect=False)  # a first run's lazy imports keep frames alive
        without = freed(None, collect=False)
        assert freed(hooks, collect=False) == without
        assert without == [True, True] or framework != "ignite"
        assert freed(hooks, collect=True) == [True, True], "the hooks keep them alive"
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("event", "iteration", "accumulate", "saved_at"),
    [
        ("run_start", 0, 1, 0),
        ("iteration_end", 2, 1, 2),
        ("iteration_end", 1, 2, 2),
        ("iteration_end", 4, 1, 4),
        ("val", 4, 1, 4),
        ("epoch_end", 4, 1, 4),
        ("epoch_start", 4, 1, 4),
    ],
)
@pytest.mark.parametrize("framework", [*LIGHTNING, "transformers"])
@pytest.mark.slow
def test_the_checkpoint_at_a_stop_resumes_at_the_next_batch(
    framework, event, iteration, accumulate, saved_at, tmp_path
):
    job = {"values": FOUR, "accumulate": accumulate, "validate": "epoch" if event == "val" else None}
    first, recorder = DRIVERS[framework](Hooks([Act(event, iteration)]), Job(tmp_path, **job)), Recorder()
    first.adapter.attach(first.native, save_at_stop=framework == "transformers" or tmp_path / "stop.ckpt")
    first.train()
    (checkpoint,) = tmp_path.iterdir()
    DRIVERS[framework](Hooks([recorder]), Job(tmp_path, **job)).train(checkpoint)
    recorder.check()
    ends = [(event.iteration, event.epoch) for event in recorder.events if event.name == "iteration_end"]
    assert ends == [(n, 1 if n <= 4 else 2) for n in range(saved_at + 1, 9)]


class EpochCounter(Counter):
    on_iteration_end = hookimpl(lambda self: None)

    @hookimpl
    def on_epoch_end(self):
        self.count += 1


@pytest.mark.parametrize("framework", DRIVERS)
@pytest.mark.slow
def test_an_epochs_checkpoint_holds_what_plugins_did_in_on_epoch_end(framework, tmp_path, caplog):
    DRIVERS[framework](Hooks([EpochCounter()]), Job(tmp_path, save="epoch")).train()
    counter = EpochCounter()
    DRIVERS[framework](Hooks([counter]), Job(tmp_path)).train(min(tmp_path.iterdir()))
    assert (counter.count_at_start, counter.count) == (1, 2)
    assert "was not loaded" not in caplog.text


@pytest.mark.parametrize("framework", ADAPTERS)
def test_a_resume_without_the_hooks_state_is_reported(framework, tmp_path, caplog):
    DRIVERS[framework](None, Job(tmp_path, save="epoch")).train()
    DRIVERS[framework](Hooks([Counter()]), Job(tmp_path)).train(min(tmp_path.iterdir()))
    assert "was not loaded starting_afresh=Counter" in caplog.text
