import json
import zipfile

import pytest

import trainhooks
from tests.project.test_docs import ROOT
from tests.support.processes import run_forked, run_python
from trainhooks.testing import Recorder

pytestmark = pytest.mark.slow


def points_in(archive):
    with zipfile.ZipFile(archive) as files:
        messages = [json.loads(line) for line in files.read("messages.json").splitlines()]
    metrics = [message["payload"]["metric"] for message in messages if message["type"] == "metric_msg"]
    return [(point["metricName"], point["step"], point["epoch"], point["metricValue"]) for point in metrics]


def test_the_demos_archives_hold_every_loss_and_accuracy(tmp_path):
    printed = run_python(ROOT / "examples/demo.py", tmp_path).stdout
    archives = list(tmp_path.glob("comet/*.zip"))
    assert [str(archive) in printed for archive in archives] == [True, True]
    journal = Recorder()
    trainhooks.replay(next(tmp_path.glob("journals/*.jsonl")), [journal])
    losses, accuracies = dict(journal.series("loss")), dict(journal.series("accuracy", "val"))
    expected = []
    for epoch in range(1, 6):
        expected += [("train/loss", n, epoch, losses[n]) for n in range(epoch * 30 - 29, epoch * 30 + 1)]
        expected.append(("val/accuracy", epoch * 30, epoch, pytest.approx(accuracies[epoch * 30])))
    assert [points_in(archive) for archive in archives] == [expected, expected]
    assert accuracies[150] > 0.85
    (resumed,) = trainhooks.read_history(tmp_path / "resumed")
    (unbroken,) = trainhooks.read_history(tmp_path / "unbroken")
    assert (resumed.series("loss"), len(resumed.series("loss"))) == (unbroken.series("loss"), 150)
    assert "the process ended with SIGKILL" in printed
    assert (tmp_path / "curves.png").stat().st_size > 10_000


def test_the_accelerate_example_trains_and_resumes(tmp_path):
    script = f"""
import runpy, pathlib
main = runpy.run_path({str(ROOT / "examples/accelerate_loop.py")!r})["main"]
main(pathlib.Path("checkpoint"), 1)
main(pathlib.Path("checkpoint"), 2)
"""
    lines = [
        line.split(" seconds=")[0] for line in run_forked("-c", script, cwd=tmp_path).stdout.splitlines()
    ]
    assert lines == [
        "run started kind=fit framework=loop resumed=False",
        "epoch ended epoch=1 iteration=8",
        "run completed iteration=8",
        "run started kind=fit framework=loop resumed=True",
        "epoch ended epoch=2 iteration=16",
        "run completed iteration=16",
    ]
