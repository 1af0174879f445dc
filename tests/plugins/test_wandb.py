"""The real SDK and its uploader, in a real helper, against the stand-in server."""

import math
import os
import shutil
from pathlib import Path

import numpy
import psutil
import pytest
from omegaconf import OmegaConf

from tests.journal.jobs import fit
from tests.support.readers import sync_wandb
from tests.support.tracking import (
    delivery_of,
    is_running,
    losses,
    printed_command,
    run_command,
    run_test,
    train,
    wait_until,
)
from tests.support.wandb_standin import API_KEY
from trainhooks import ConfigError, Hooks, replay
from trainhooks.plugins.wandb import WandB
from trainhooks.testing import check_plugin

pytestmark = pytest.mark.slow


@pytest.fixture
def online(wandb_server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", API_KEY)
    return wandb_server


@pytest.mark.parametrize("has_key", [True, False], ids=["online", "offline"])
def test_a_fit_its_resume_and_its_test_are_one_run(wandb_server, monkeypatch, caplog, has_key):
    if has_key:
        monkeypatch.setenv("WANDB_API_KEY", API_KEY)
    options = OmegaConf.create({"project": "digits", "entity": "team", "tags": ["a", 2], "deadline": 90})
    first, second = (
        Hooks([WandB(**options)], params={"lr": lr, "widths": [4, 2]}, name="first") for lr in (0.1, 0.2)
    )
    train(first)
    second.load_state_dict(first.state_dict())
    train(second, epochs=3)
    with second.loop("test") as loop:
        loop.log_metrics({"loss": math.nan}, stage="test")
    if not has_key:
        assert wandb_server.operations == []
        sync_wandb()

    ((name, run),) = wandb_server.runs.items()
    assert name == first.plugin("wandb").job
    described = [run.fields[key] for key in ("project", "entity", "displayName", "tags")]
    assert described == ["digits", "team", "first", ["a", "2"]]
    assert (run.config["lr"], run.config["widths"]) == (0.2, [4, 2])
    assert (run.series("train/loss"), run.series("val/loss")) == (losses(9), [(3, -1), (6, -2), (9, -3)])
    assert math.isnan(run.summary["test/loss"])
    assert (run.exit_code, run.summary["test/status"]) == (0, "completed")
    assert set(run.files) == {"config.yaml", "wandb-summary.json"}  # no code, output or machine details
    assert "not delivered" not in caplog.text
    assert API_KEY not in caplog.text


def test_the_environment_is_followed_and_a_failure_is_marked(online, monkeypatch):
    settings = {"PROJECT": "p", "NAME": "n", "TAGS": "a,b", "RUN_ID": "mine", "RUN_GROUP": "g", "DIR": "out"}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    with pytest.raises(ZeroDivisionError):
        train(Hooks([WandB(deadline=90)], name="other"), each=lambda iteration: 1 / (iteration - 3))
    run = online.runs["mine"]
    described = [run.fields[key] for key in ("project", "displayName", "tags", "groupName")]
    assert (described, run.exit_code, os.listdir()) == (["p", "n", ["a", "b"], "g"], 1, ["out"])


def test_a_passing_fault_is_retried(online):
    online.fail_once, online.stream_answers = "RunResumeStatus", [500]
    train(Hooks([WandB(job="job", deadline=90)]))
    assert (online.stream_answers, online.runs["job"].series("train/loss")) == ([], losses(6))


def test_rows_that_the_sdk_gave_up_are_sent_by_the_printed_command(online, caplog):
    online.stream_answers = [400]
    train(Hooks([tracker := WandB(job="job", deadline=90)]))
    assert "the SDK gave up uploading" in caplog.text
    assert not delivery_of(tracker.path)["done"]
    run_command(printed_command(caplog), cwd="/")
    assert online.runs["job"].series("train/loss") == losses(6)


def test_a_second_delivery_sends_only_the_rows_that_the_server_lacks(online):
    train(Hooks([tracker := WandB(job="job", deadline=90)]))
    run = online.runs["job"]
    run.lines = {offset: row for offset, row in run.lines.items() if offset < 2}  # the summary is ahead
    replay(tracker.path, [WandB(job="job", deadline=90)])
    assert run.series("train/loss") == losses(6)


def test_a_refused_key_stops_delivery_and_is_not_printed(online, caplog, capfd):
    online.graphql_status = 401
    run_test(Hooks([WandB(deadline=90)]))
    assert "check the API key" in caplog.text
    assert API_KEY not in caplog.text + "".join(capfd.readouterr())


def test_online_without_a_key_says_so(wandb_server, caplog):
    run_test(Hooks([WandB(mode="online", deadline=90)]))
    assert "set WANDB_API_KEY" in caplog.text


def test_a_deleted_offline_run_is_warned_of_and_written_again(wandb_server, caplog):
    def each(iteration):
        if iteration == 3:
            shutil.rmtree(
                wait_until(lambda: list(Path("wandb").glob("offline-run-*/trainhooks-*")))[0].parent
            )

    train(Hooks([WandB(job="job", deadline=90)]), each=each)
    assert "was deleted" in caplog.text
    run_command(printed_command(caplog))
    sync_wandb()
    assert wandb_server.runs["job"].series("train/loss") == losses(6)


def test_disabled_writes_nothing():
    run_test(Hooks([WandB(mode="disabled")]))
    assert os.listdir() == []


@pytest.mark.parametrize(
    "options",
    [{"project": "a/b"}, {"mode": "shared"}, {"tags": "one"}, {"tags": ["x" * 65]}, {"directory": 1}],
)
def test_mistakes_are_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        WandB(**options)


def test_the_contract(caplog):
    check_plugin(lambda: WandB(deadline=90))
    assert "not delivered" not in caplog.text


def test_an_image_that_did_not_arrive_is_sent_by_the_next_run(online, caplog):
    online.upload_status = 403
    hooks = Hooks([WandB(job="job", deadline=90)])
    with hooks.loop() as loop:
        loop.log_image("sample", numpy.zeros((4, 4)))
    assert "gave up uploading: media/images/train/sample" in caplog.text
    online.upload_status = 200
    run_test(hooks)
    run = online.runs["job"]
    ((_, image),) = run.series("train/sample")
    assert run.files[image["path"]].startswith(b"\x89PNG")


def test_a_sigterm_to_every_process_loses_no_row(online):
    def each(iteration):
        if iteration == 3:
            wait_until(lambda: online.runs and online.runs["job"].rows)
            for process in psutil.Process().children(recursive=True):
                if process.name() == "wandb-core":
                    process.parent().terminate()
                    process.terminate()
                    wait_until(lambda ended=process: not is_running(ended))

    train(Hooks([WandB(job="job", deadline=90)]), each=each)
    assert (online.runs["job"].series("train/loss"), online.runs["job"].exit_code) == (losses(6), 0)


def test_an_offline_job_that_was_killed_and_resumed_arrives_whole(wandb_server):
    def loss(iteration):
        if iteration == 4:
            wait_until(lambda: list(Path("wandb").glob("offline-run-*/trainhooks-*")))
        return iteration

    _, checkpoints = fit(5, loss=loss, crash=True, plugins=[first := WandB(deadline=0)])
    assert not delivery_of(first.path)["done"]
    stillborn = Path(f"wandb/offline-run-20200101_000000-{first.job}/run.wandb")  # a kill as the SDK started
    stillborn.parent.mkdir()
    stillborn.touch()
    fit(7, checkpoint=checkpoints[3], plugins=[WandB(deadline=90)])
    sync_wandb()
    (run,) = wandb_server.runs.values()
    assert (run.series("train/loss"), run.exit_code) == ([(step, step) for step in range(1, 8)], 0)
