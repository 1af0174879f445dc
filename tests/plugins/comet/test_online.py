"""The real SDK, in a real helper, against the stand-in server."""

import logging
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.journal.jobs import fit
from tests.support.processes import run_python
from tests.support.readers import upload_comet
from tests.support.tracking import (
    API_KEY,
    delivery_of,
    helpers_of,
    losses,
    printed_command,
    recorded,
    run_command,
    run_test,
    train,
    wait_until,
)
from trainhooks import ConfigError, Hooks
from trainhooks.plugins.comet import Comet, _plugin

pytestmark = pytest.mark.slow


def online(**options):
    return Comet(**{"api_key": API_KEY, "deadline": 90, **options})


def finish(caplog):
    run_command(printed_command(caplog), env={**os.environ, "COMET_API_KEY": API_KEY})


def test_a_clean_run_then_its_test(server, caplog):
    comet = online(workspace="team", project_name="digits", experiment_name="first", tags=["a", "b"])
    hooks = Hooks([comet], params={"lr": 0.1, "widths": [4, 2], "api_key": "swordfish"})
    long = "x" * 120
    train(hooks, each=lambda iteration: iteration == 4 and setattr(comet, "name", "second"))
    assert server.runs[comet.version].others["Name"] == "second"
    with hooks.loop("test") as loop:
        loop.log_metrics({"loss": math.nan, f"{long}1": 1, f"{long}2": 2}, stage="test")

    ((key, run),) = server.runs.items()
    assert (key, run.workspace, run.project, run.tags) == (comet.version, "team", "digits", {"a", "b"})
    assert run.params == {"lr": 0.1, "widths": "[4, 2]", "api_key": "***"}
    assert run.series("train/loss") == losses(6)
    assert [point.epoch for point in run.metrics if point.name == "train/loss"] == [1, 1, 1, 2, 2, 2]
    assert run.series("val/loss") == [(3, -1), (6, -2)]
    assert run.series("test/loss") == [(6, "NaN")]
    assert len({point.name[:100] for point in run.metrics}) == 5
    assert run.status == "finished"
    assert {path.rpartition("/")[2] for _, path, _ in server.requests} == {
        *("run", "update", "update-status", "add-tags-to-experiment", "log-other", "parameter", "metric")
    }
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert not any(API_KEY in path.read_text() for path in Path(".trainhooks").iterdir())


def test_a_failed_run_shows_as_crashed_and_its_resume_continues_the_experiment(server):
    first, saved = Hooks([online()]), {}

    def each(iteration):
        if iteration == 3:
            saved.update(first.state_dict())
            raise MemoryError("too big")

    with pytest.raises(MemoryError):
        train(first, each=each)
    (run,) = server.runs.values()
    assert (run.status, run.error) == ("crashed", "MemoryError: too big")

    second = Hooks([online()])
    second.load_state_dict(saved)
    train(second)
    assert (len(server.runs), run.status, run.series("train/loss")) == (1, "finished", losses(6))


@pytest.mark.parametrize("fault", ["outage", "hang", "throttle", "server_error"])
@pytest.mark.parametrize("lasts", [False, True], ids=["ends", "lasts"])
def test_a_fault_loses_nothing_and_repeats_nothing(server, caplog, fault, lasts):
    comet = online(deadline=1.5 if lasts else 90)
    moments = {}

    def each(iteration):
        if iteration == 100:
            wait_until(lambda: server.runs and len(server.runs[comet.version].metrics) == 100)
            # What was sent but not yet recorded as delivered would rightly be sent again.
            wait_until(lambda: delivery_of(comet.path)["lines"] == comet.path.read_bytes().count(b"\n"))
            setattr(server, fault, True)
        elif iteration == 2000:
            # The loop came this far while the server took nothing.
            assert len(server.runs[comet.version].metrics) == 100
            if not lasts:
                time.sleep(1) if fault == "hang" else wait_until(lambda: "events wait on disk" in caplog.text)
                setattr(server, fault, False)
        moments["last batch"] = time.monotonic()

    train(Hooks([comet]), epochs=1, batches=2500, each=each)
    assert not helpers_of()
    if lasts:
        assert time.monotonic() - moments["last batch"] < 1.5 + 8
        server.outage, server.hang = server.hang, False  # so that no held request is answered late
        setattr(server, fault, False)
        server.outage = False
        finish(caplog)
    run = server.runs[comet.version]
    assert (run.series("train/loss"), run.status) == (losses(2500), "finished")
    assert API_KEY not in caplog.text


def test_a_batch_that_arrived_without_an_answer_is_not_sent_again(server):
    server.lose_answers = 2
    train(Hooks([comet := online()]), epochs=1, batches=2500)
    assert server.lose_answers == 0
    assert server.runs[comet.version].series("train/loss") == losses(2500)


def test_a_bad_key_fails_the_start_and_is_not_printed(server, caplog, capfd, monkeypatch):
    monkeypatch.setattr(_plugin, "START_SECONDS", 90)
    server.bad_key = True
    with pytest.raises(ConfigError, match="refused the API key") as caught:
        train(Hooks([online()]), each=lambda iteration: pytest.fail("training began"))
    assert API_KEY not in str(caught.value) + caplog.text + "".join(capfd.readouterr())
    assert not helpers_of()


@pytest.mark.parametrize("fault", ["outage", "hang"])
def test_a_server_that_is_away_from_the_start_only_warns(server, caplog, fault):
    setattr(server, fault, True)
    comet = online(deadline=0.5, project_name="digits")
    train(Hooks([comet]), each=lambda iteration: wait_until(lambda: "wait on disk" in caplog.text))
    setattr(server, fault, False)
    finish(caplog)
    run = server.runs[comet.version]
    assert (run.project, run.series("train/loss")) == ("digits", losses(6))


def test_thinning_takes_batch_metrics_only_and_says_so(server, caplog):
    comet = online(rate_limit=1000)
    train(Hooks([comet]), epochs=5, batches=1000)
    run = server.runs[comet.version]
    sent = run.series("train/loss")
    assert 800 < len(run.metrics) <= 1000
    assert set(sent) <= set(losses(5000))
    assert sent[-1] == (5000, 1 / 5000)
    assert len(run.series("val/loss")) == 5
    assert "thinning batch metrics" in caplog.text
    assert f"thinned {5000 - len(sent):,} of 5,005 values" in caplog.text
    assert recorded(comet.path).series("loss") == losses(5000)
    assert delivery_of(comet.path)["done"]


def test_two_instances_keep_to_their_own_experiments_and_a_fresh_fit_gets_a_new_one(server):
    one, two = online(), online()
    hooks = Hooks([one, two])
    train(hooks)
    keys = [one.version, two.version]
    train(hooks, epochs=1)
    counts = [len(server.runs[key].series("train/loss")) for key in [*keys, one.version, two.version]]
    assert counts == [6, 6, 3, 3]


def test_a_disabled_sdk_sends_nothing(server):
    run_test(Hooks([online(sdk_options={"disabled": True})]))
    assert server.requests == []


def test_sdk_options_reach_the_sdk(server, monkeypatch):
    monkeypatch.setattr(_plugin, "START_SECONDS", 90)
    with pytest.raises(ConfigError, match="no option 'log_cod'"):
        run_test(Hooks([online(sdk_options={"log_cod": True})]))
    run_test(Hooks([comet := online(sdk_options={"log_code": __file__})]))
    assert any(path.endswith("asset/upload") for _, path, _ in server.requests)
    assert server.runs[comet.version].status == "finished"


def test_a_hang_cannot_hold_the_end_through_experiment(server):
    script = f"""
import os, sys
from trainhooks import Hooks
from trainhooks.plugins.comet import Comet

with Hooks([comet := Comet(api_key="{API_KEY}", deadline=1)]).loop():
    experiment = comet.experiment
    print(flush=True)
    input()
    experiment.log_metric("extra", 1)
os._exit(0)
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as process:
        process.stdout.readline()
        server.hang = True
        try:
            output = process.communicate("\n", timeout=30)[1]
        finally:
            process.kill()
    assert "still sending what was logged through `experiment`" in output
    assert "this command finishes the job" in output


def test_the_process_is_left_as_it_was_found_until_experiment_is_asked_for(server):
    script = f"""
import os, random, sys
from tests.support.tracking import train
from trainhooks import Hooks
from trainhooks.plugins.comet import Comet

def state():
    return sys.excepthook, sys.stdout, random.getstate(), dict(os.environ)

before = state()
one, two = Comet(api_key="{API_KEY}", deadline=90), Comet(api_key="{API_KEY}", deadline=90)
train(Hooks([one]))
assert state() == before and "comet_ml" not in sys.modules

def each(iteration):
    first, second = one.experiment, two.experiment
    first.log_other("who", "one")
    second.log_other("who", "two")
    assert state()[1:] == before[1:]
    print(one.version, two.version)
    raise KeyError("crash")

try:
    train(Hooks([one, two]), each=each)
except KeyError:
    pass
"""
    keys = run_python("-c", script).stdout.split()
    assert [(server.runs[key].others["who"], server.runs[key].status) for key in keys] == [
        ("one", "crashed"),
        ("two", "crashed"),
    ]
    assert not any("output" in path or "upload" in path for _, path, _ in server.requests)

    server.bad_key = True
    script = f"from trainhooks.plugins.comet import Comet; Comet(api_key='{API_KEY}').experiment.url"
    output = run_python("-c", script, status=1).stderr
    assert "Comet opened no experiment" in output
    assert API_KEY not in output


def test_a_refusal_costs_only_the_refused_item_and_no_batch_is_larger_than_the_sdks(server, caplog):
    server.refuse = lambda item: (
        -7 in (item.get("metricValue"), item.get("parameterValue"))
        or (item.get("fileName") == "train/unwanted")
    )
    with Hooks([comet := online()], params={"good": 1, "bad": -7}).loop() as loop:
        for step in loop.iterations(range(1, 41)):
            loop.log_metrics({"loss": -7 if step in (5, 30) else 1})
        loop.log_metrics({f"wide{index}": 1 for index in range(1500)})
        for name in ("unwanted", "wanted"):
            loop.log_text(name, "hello", stage="train")
    run = server.runs[comet.version]
    assert sorted(run.series("train/loss")) == [(step, 1) for step in range(1, 41) if step not in (5, 30)]
    assert (run.params, [asset.name for asset in run.assets]) == ({"good": 1}, ["train/wanted"])
    assert (len(run.metrics), server.largest_batch) == (1538, 1000)
    assert [caplog.text.count(f"'{name}' was refused") for name in ("train/loss", "bad")] == [1, 1]


def test_a_key_that_is_revoked_in_mid_run_drops_nothing(server, caplog):
    def each(iteration):
        if iteration == 2:
            wait_until(lambda: server.runs and server.runs[comet.version].metrics)
            server.bad_key = True

    train(Hooks([comet := online(deadline=2)]), each=each)
    server.bad_key = False
    finish(caplog)
    assert set(server.runs[comet.version].series("train/loss")) == set(losses(6))


SETUP = f"""
import io, sys
from tests.support.tracking import train
from trainhooks import Hooks
from trainhooks.plugins.comet import Comet

def new():
    return Hooks([Comet(api_key="{API_KEY}", save_dir="runs", online=sys.argv[1] == "online", deadline=90)])

class Module:
    def on_fit_start(self, hooks, name):
        self.kept = hooks.plugin("comet").experiment
        self.kept.log_metric(name, 1)

first, second, module = new(), new(), Module()
train(first, epochs=1)
saved = first.state_dict()
print(first.plugin("comet").version)

module.on_fit_start(first, "before a fresh fit")
train(first, epochs=1)
print(first.plugin("comet").version)

module.on_fit_start(second, "before a resume")
second.load_state_dict(saved)
train(second, each=lambda iteration: iteration > 4 and module.kept.log_metric("own", 1))
module.on_fit_start(second, "before no run")
module.kept._log_model("weights", io.BytesIO(b"w"), file_name="w.bin")  # as the SDK's integrations do
"""


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_what_is_logged_before_a_run_reaches_that_run_and_later_calls_have_the_step(server, mode):
    resumed, fresh = run_python("-c", SETUP, mode).stdout.split()
    if mode == "offline":
        upload_comet()
    names = {
        key: {p.name for p in run.metrics if p.name.startswith("before")} for key, run in server.runs.items()
    }
    assert names == {fresh: {"before a fresh fit"}, resumed: {"before a resume", "before no run"}}
    assert [asset.content for asset in server.runs[resumed].assets] == [b"w"]
    assert sorted(server.runs[resumed].series("own")) == [(5, 1), (6, 1)]


@pytest.mark.parametrize("status", [413, 500])
def test_an_upload_that_fails_holds_up_nothing_and_is_not_counted_as_delivered(server, caplog, status):
    server.upload_status = status
    hooks = Hooks([comet := online(deadline=5 if status == 500 else 90)])
    with hooks.loop() as loop:
        for name in ("unlucky", "lucky"):
            loop.log_text(name, "hello")
        for _, loss in loop.iterations(losses(1500)):
            loop.log_metrics({"loss": loss})
        wait_until(lambda: server.runs and server.runs[comet.version].assets)
        wait_until(lambda: delivery_of(comet.path)["lines"] > 3000)
    journal, run = comet.path, server.runs[comet.version]
    assert (run.series("train/loss"), run.status) == (losses(1500), "finished")
    assert delivery_of(journal)["done"] == ("'train/unlucky' was refused" in caplog.text) == (status == 413)
    if status == 500:
        server.upload_status = 200
        later = Hooks([online()])
        later.load_state_dict(hooks.state_dict())
        run_test(later)
        assert [asset.name for asset in run.assets] == ["train/lucky", "train/unlucky"]
        assert (run.series("train/loss"), delivery_of(journal)["done"]) == (losses(1500), True)


def test_a_late_delivery_leaves_the_newer_status(server):
    _, checkpoints = fit(2, crash=True, plugins=[first := online(deadline=0)])
    delivery = Path(f"{first.path}.delivery")
    hidden = delivery.rename("hidden")
    fit(3, checkpoint=checkpoints[2], plugins=[online()])
    hidden.rename(delivery)
    run_command(delivery_of(first.path)["command"], env={**os.environ, "COMET_API_KEY": API_KEY})
    (run,) = server.runs.values()
    assert (len(run.metrics), run.status, run.others["fit/status"]) == (3, "finished", "completed")
