import math
import os

import pytest

from tests.support.tracking import losses, printed_command, run_command, train
from trainhooks import Hooks
from trainhooks.plugins.mlflow import MLflow
from trainhooks.testing import check_plugin

pytestmark = pytest.mark.slow


def read(experiment):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{os.path.abspath('mlflow.db')}")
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


def test_the_contract():
    # Each of the check's dozen runs would wait seconds for MLflow's import. Delivery is tested above.
    check_plugin(lambda: MLflow(deadline=0))
