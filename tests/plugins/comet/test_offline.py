import os
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import run_forked, run_python
from tests.support.tracking import API_KEY, archived, losses, printed_command, run_command, run_test, train
from trainhooks import Hooks
from trainhooks.plugins.comet import Comet
from trainhooks.testing import check_plugin

pytestmark = pytest.mark.slow


def offline(**options):
    return Comet(**{"save_dir": "runs", "deadline": 90, **options})


def archives():
    return sorted(Path("runs").glob("*.zip"))


def upload():
    arguments = ["-m", "comet_ml.scripts.comet", "upload", *archives()]
    output = run_python(*arguments, env={**os.environ, "COMET_API_KEY": API_KEY}).stderr
    assert f"Number of uploaded experiments: {len(archives())}" in output
    assert "WARNING" not in output


def test_a_fit_its_resume_and_its_test_upload_into_one_experiment(server):
    options = {"project_name": "digits", "workspace": "team", "experiment_name": "first", "tags": ["a"]}
    first, second = (Hooks([offline(**options)], params={"lr": 0.1, "widths": [4, 2]}) for _ in range(2))
    train(first)
    second.load_state_dict(first.state_dict())
    train(second, epochs=3)
    run_test(second)
    assert len(archives()) == 3
    assert server.requests == []

    upload()
    ((key, run),) = server.runs.items()
    assert (key, run.project, run.workspace) == (first.plugin("comet").version, "digits", "team")
    assert (run.tags, run.others["Name"], run.params) == ({"a"}, "first", {"lr": 0.1, "widths": "[4, 2]"})
    assert sorted(run.series("train/loss")) == losses(9)
    assert sorted(point[1:4] for point in run.metrics if point.name == "val/loss") == [
        (-3, 9, 3),
        (-2, 6, 2),
        (-1, 3, 1),
    ]
    assert (run.series("test/loss"), run.error) == ([(9, 0.25)], None)


def test_offline_nothing_is_thinned_and_a_failure_is_in_the_archive():
    with pytest.raises(ZeroDivisionError):
        train(Hooks([offline()]), batches=15_000, each=lambda iteration: 1 / (iteration - 13_000))
    found = archived(*archives())
    assert [(p["metric"]["step"], p["metric"]["metricValue"]) for p in found["metric_msg"]] == losses(13_000)
    assert found["experiment"][0]["customer_error_message"] == "ZeroDivisionError: division by zero"


def test_an_archive_that_missed_the_deadline_is_written_by_the_printed_command(caplog):
    train(Hooks([offline(deadline=0)]))
    assert archives() == []
    run_command(printed_command(caplog), cwd="/")
    assert len(archived(*archives())["metric_msg"]) == 8
    assert sorted(path.suffix for path in Path("runs").iterdir()) == ["", ".zip"]


SEEDED = """
import random
from tests.support.tracking import train
from trainhooks import Hooks
from trainhooks.plugins.comet import Comet

for options in ({}, {"log_code": True}):
    random.seed(0)
    comet = Comet(save_dir="runs", experiment_key="k" * 32, sdk_options=options, deadline=90)
    train(Hooks([comet]), each=lambda iteration: iteration == 1 and comet.experiment.log_text("hello"))
"""


def test_seeded_segments_do_not_overwrite_each_other_and_code_goes_only_when_asked_for(server):
    Path("script.py").write_text(SEEDED)
    run_python("script.py")
    assert len(archives()) == 4
    sources = [p for p in archived(*archives())["file_upload"] if p["upload_type"] == "source_code"]
    assert len(sources) == 1
    contents = [files.read(name) for files in map(zipfile.ZipFile, archives()) for name in files.namelist()]
    assert (contents.count(SEEDED.encode()), contents.count(b"hello")) == (1, 2)
    upload()
    assert list(server.runs) == ["k" * 32]


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_lightning_ranks_make_one_experiment(strategy):
    run_forked(Path(__file__).with_name("lightning_job.py"), strategy)
    found = archived(*archives())
    keys = [Path(f"key-{who}").read_text() for who in (0, 1, "script")]
    assert len({*keys, *(experiment["offline_id"] for experiment in found["experiment"])}) == 1
    assert {other["value"] for other in found["log_other"] if other["key"] == "rank"} == {0}
    names = [point["metric"]["metricName"] for point in found["metric_msg"]]
    assert (names.count("train/loss"), names.count("test/score")) == (3, 1)


def test_the_contract(caplog):
    check_plugin(offline)
    assert "not delivered" not in caplog.text


def test_the_archives_of_one_key_sort_in_the_order_of_writing():
    hooks, written = Hooks([offline()]), []
    for _ in range(4):
        run_test(hooks)
        written += set(archives()) - set(written)
    assert written == archives()
