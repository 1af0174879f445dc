import math
import os

import pytest
from omegaconf import OmegaConf

from tests.support.readers import mlflow_client
from tests.support.tracking import losses, printed_command, run_command, train, wait_until
from trainhooks import Hooks
from trainhooks.plugins.mlflow import MLflow
from trainhooks.testing import check_plugin

pytestmark = pytest.mark.slow


def read(experiment):
    client = mlflow_client()
    (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

    def series(name):
        return sorted(
            (metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name)
        )

    return run, series


def test_a_failed_fit_and_its_resume_are_one_run(caplog):
    options = {"experiment_name": "digits", "run_name": "first", "tags": {"team": "vision"}}
    first = Hooks([MLflow(**options, deadline=120)], params={"lr": 0.1, "widths": [4, 2]})
    saved = {}

    def each(iteration):
        if iteration == 1500:
            saved.update(first.state_dict())
            raise MemoryError

    with pytest.raises(MemoryError):
        train(first, batches=1000, each=each)
    assert read("digits")[0].info.status == "FAILED"

    second = Hooks([MLflow(**options, deadline=0)], params={"lr": 0.01})
    second.load_state_dict(saved)
    with second.loop() as loop:
        loop.log_metrics({"top@1": 1, "top#1": 2, "../up": 3, "odd": math.nan}, stage="val")
    assert "goes in a tag" in run_command(printed_command(caplog), cwd="/").stderr

    run, series = read("digits")
    assert (run.info.status, run.info.run_name, run.data.tags["team"]) == ("FINISHED", "first", "vision")
    assert (run.data.params, run.data.tags["latest/lr"]) == ({"lr": "0.1", "widths": "[4, 2]"}, "0.01")
    assert (series("train/loss"), series("val/loss")) == (losses(1500), [(1000, -1)])
    assert math.isnan(run.data.metrics.pop("val/odd"))
    assert sorted(value for value in run.data.metrics.values() if value >= 1) == [1, 2, 3]


def test_an_unusable_uri_is_reported_without_its_password(caplog):
    train(Hooks([MLflow("nosuch://me:swordfish@127.0.0.1/db", deadline=120)]))
    assert "cannot use this tracking_uri" in caplog.text
    assert "leaves out the secret tracking_uri" in caplog.text
    assert "swordfish" not in caplog.text


def test_the_contract(caplog):
    check_plugin(lambda: MLflow(deadline=120))
    assert "not delivered" not in caplog.text
    runs = mlflow_client().search_runs(["0"])
    assert {run.info.status for run in runs} == {"FINISHED", "FAILED"}


def test_a_refused_param_costs_only_itself_in_the_run_that_the_environment_names(caplog, monkeypatch):
    client = mlflow_client()
    run_id = client.create_run("0").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    with Hooks([MLflow(deadline=120)], params={"first": 1}).loop() as loop:
        wait_until(lambda: client.get_run(run_id).data.params)
        client.log_param(run_id, "momentum", "set by hand")
        loop.log_params({"momentum": 0.9, **{f"p{index}": index for index in range(150)}})
        loop.log_metrics({"loss": 1})
    data = client.get_run(run_id).data
    assert (len(data.params), data.metrics) == (152, {"train/loss": 1})
    assert caplog.text.count("'momentum' was refused") == 1


def test_the_experiment_id_in_the_environment_is_followed(monkeypatch):
    client = mlflow_client()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment := client.create_experiment("chosen"))
    train(Hooks([MLflow(**OmegaConf.create({"tags": {"seed": 1}, "deadline": 120}))]))
    assert [run.data.tags["seed"] for run in client.search_runs([experiment])] == ["1"]


@pytest.mark.parametrize("uri", ["sqlite+pysqlite:///{}a.db?timeout=9", "{}store", "file:{}store"])
def test_a_relative_store_is_made_absolute(uri):
    assert MLflow(uri.format("")).options_for_helper()["tracking_uri"] == uri.format(f"{os.getcwd()}/")


def test_the_printed_command_does_not_swap_a_left_out_uri_for_a_local_store(caplog):
    train(Hooks([MLflow("http://me:swordfish@127.0.0.1:9", deadline=0)]))
    assert "set MLFLOW_TRACKING_URI" in run_command(printed_command(caplog), status=1).stderr
    assert os.listdir() == [".trainhooks"]


def test_names_that_a_file_store_cannot_both_have_are_kept_apart(monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    with Hooks([MLflow("store", deadline=120)]).loop() as loop:
        loop.log_metrics({"a/b": 1, "a": 2, "c": 3, "c/d": 4})
    (run,) = MlflowClient(os.path.abspath("store")).search_runs(["0"])
    names = {value: name.partition("-")[0] for name, value in run.data.metrics.items()}
    assert names == {1: "train/a/b", 2: "train.a", 3: "train/c", 4: "train.c.d"}


@pytest.mark.parametrize("status", [413, 503])
def test_only_an_upload_that_is_too_large_counts_as_refused(status):
    from requests import Response

    from trainhooks.plugins.mlflow._sender import _REFUSAL

    response = Response()
    response.status_code = status
    with pytest.raises(OSError) as caught:
        response.raise_for_status()
    assert bool(_REFUSAL.search(str(caught.value))) == (status == 413)
