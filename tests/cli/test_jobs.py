import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.journal.jobs import evaluate, fit
from tests.support.tracking import recorded
from trainhooks import Hooks, JournalWriter
from trainhooks._journal.lineage import Lineage
from trainhooks.cli._curves import make_curve
from trainhooks.cli._plot import draw, read_traces
from trainhooks.plugins.journal import Journal


def shown(command, path):
    return json.loads(command("show", path, "--json").stdout)[-1]


def test_show_calls_a_live_run_running_and_gives_the_time_left(command):
    with Hooks([journal := Journal()], name="base").loop() as loop:
        for _ in loop.epochs(2):
            for batch in loop.iterations(range(4)):
                if (loop.run.epoch, batch) == (1, 2):
                    facts, text = shown(command, journal.path), command("show", journal.path).stdout
    assert (facts["status"], facts["alive"], facts["total_iterations"]) == ("running", True, 8)
    assert facts["seconds_left"] == pytest.approx(3 * facts["seconds"], abs=0.01)
    assert all(word in text for word in ("base", "running\n", " ago", "time left", "iteration 2 of 8"))


@pytest.mark.slow
def test_show_tells_a_killed_run_and_says_what_it_cannot_know_of_another_machine(command):
    script = "import os, trainhooks\nwith trainhooks.Hooks(['journal']).loop(): os.kill(os.getpid(), 9)"
    with subprocess.Popen([sys.executable, "-c", script]) as victim:
        os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WNOWAIT)
        assert shown(command, "journals")["alive"] is False  # though nobody has reaped it
    assert victim.returncode == -signal.SIGKILL
    assert "interrupted (killed: its process is gone" in command("show", "journals").stdout
    (path,) = Path("journals").iterdir()
    start = json.loads(path.read_text())
    start["process"]["host"] = "node-7"
    for age, status in ((0, "running"), (3600, "interrupted")):
        path.write_text(json.dumps({**start, "time": start["time"] - age}) + "\n")
        assert (shown(command, path)["status"], shown(command, path)["alive"]) == (status, None)
        assert "on node-7 cannot be seen" in command("show", path).stdout


@pytest.mark.parametrize(
    ("differs_from", "verdict"), [(99, "the losses match"), (5, "loss differs from iteration 5: 5.5, was 5")]
)
def test_the_resume_audit(command, differs_from, verdict):
    parent, checkpoints = fit(6, crash=True)
    fit(
        9,
        checkpoint=checkpoints[2],
        loss=lambda i: i + 0.5 * (i >= differs_from),
        plugins=[child := Journal()],
    )
    assert (
        f"iterations 3 to 6 repeat run {parent.id[:8]}, and {verdict}" in command("show", child.path).stdout
    )
    fit(9, checkpoint=checkpoints[6], plugins=[child])
    assert shown(command, child.path)["audit"] is None


def test_compare(command):
    for name, lr, accuracy in (("a", 0.1, 0.5), ("=1+1", -0.2, 0.9), ("c", "@x", None)):
        _, checkpoints = fit(3, name=name, params={"lr": lr, "same": 1}, crash=accuracy is None)
        if accuracy:
            evaluate(checkpoints[3], accuracy, name=name)
    header, *rows = csv.reader(
        command("compare", "journals", "--csv", "--sort", "test/accuracy").stdout.splitlines()
    )
    assert header[4:] == [
        "iteration",
        "lr",
        *(f"{m} {w}" for m in ("train/loss", "test/accuracy") for w in ("last", "best")),
    ]
    assert [row[1:3] + row[5:] for row in rows] == [
        ["'=1+1", "completed", "-0.2", "3.0", "1.0", "0.9", "0.9"],
        ["a", "completed", "0.1", "3.0", "1.0", "0.5", "0.5"],
        ["c", "failed", "'@x", "3.0", "1.0", "", ""],
    ]
    jobs = json.loads(
        command("compare", "journals", "--json", "--sort", "lr", "--reverse", "-m", "loss").stdout
    )
    assert [(job["params"], len(job["metrics"])) for job in jobs] == [
        ({"lr": lr}, 1) for lr in ("@x", 0.1, -0.2)
    ]
    assert len(command("compare", "journals").stdout.splitlines()) == 4
    assert "Did you mean 'status'" in command("compare", "journals", "--sort", "staus", status=2).stderr


def test_a_replay_of_the_surviving_line(command):
    _, checkpoints = fit(4, loss=lambda _: 1, crash=True, name="a")
    evaluate(checkpoints[4], 0.1, name="a")
    fit(3, checkpoint=checkpoints[2], loss=lambda _: 2, name="a")
    command("replay", "journals", "--surviving-line", "-p", "journal", "-o", "directory=clean")
    recorders = [recorded(path) for path in sorted(Path("clean").iterdir())]
    assert [recorder.series("loss") for recorder in recorders] == [[(1, 1), (2, 1)], [(3, 2)]]


@pytest.mark.slow
def test_plot_draws_one_curve_for_a_job_with_its_name_and_its_resumes(command):
    _, checkpoints = fit(4, loss=lambda _: 1, crash=True, name="base")
    fit(3, checkpoint=checkpoints[2], loss=lambda _: 2, name="base")
    figure = draw(*read_traces(Lineage(Path("journals").iterdir()).jobs()))
    lines = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert lines == [[[1, 1], [2, 1], [3, 2]], [[2, 0.02]]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["base", "resumed here"]
    command("plot", "journals", "--smooth", "0.9")


def test_smoothing_starts_at_the_first_value_and_evens_out_noise():
    smoothed = make_curve(range(200), [6.0, 4.0] * 100, 0.9).smoothed
    assert smoothed[0].value == pytest.approx(6)
    assert all(abs(point.value - 5) < 0.1 for point in smoothed[30:])


def test_two_journals_of_one_run_are_replayed_once(command):
    fit(2, plugins=[Journal(), JournalWriter("journals")])
    assert "Replayed 1 journal." in command("replay", "journals", "-p", "journal", "-o", "directory=a").stdout
