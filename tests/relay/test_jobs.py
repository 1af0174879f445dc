import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.journal.jobs import evaluate, fit
from tests.relay.sinks import Historian, Namer, Sink
from tests.support.tracking import is_running, printed_command, run_command, train, wait_until
from trainhooks import Hooks, Relay
from trainhooks.plugins.journal import Journal
from trainhooks.testing import Recorder

pytestmark = pytest.mark.slow


def test_a_fork_hears_the_surviving_line_first_and_later_runs_follow_it():
    def plugins(rewind="fork"):
        return [Relay(Historian, {"path": "past", "rewind": rewind})]

    _, first = fit(3, loss=lambda _: 1, plugins=plugins())
    evaluate(first[1], 9, plugins())
    _, second = fit(3, checkpoint=first[2], loss=lambda _: 2, plugins=plugins())
    fit(4, checkpoint=second[3], loss=lambda _: 3, plugins=plugins())
    fit(4, checkpoint=second[3], loss=lambda _: 4, plugins=plugins("keep"))
    fit(4, checkpoint=first[3], loss=lambda _: 5, plugins=plugins())  # back onto the abandoned branch
    heard = [json.loads(line) for line in Path("past").read_text().splitlines()]
    fork, next_fork = heard[2][0], heard[5][0]
    assert len({"job", fork, next_fork}) == 3
    assert heard == [
        ["job", None, [[1, 1], [2, 1], [3, 1]]],
        ["job", None, [[1, 9]]],
        [fork, "job", [[1, 1], [1, 9], [2, 1], [3, 2]]],
        [fork, None, [[4, 3]]],
        [fork, None, [[4, 4]]],
        [next_fork, fork, [[1, 1], [1, 9], [2, 1], [3, 1], [4, 5]]],
    ]


def test_a_replay_of_the_surviving_line_is_not_rewound_by_the_originals_beside_it():
    _, checkpoints = fit(3, plugins=[Journal(".trainhooks")])
    fit(3, checkpoint=checkpoints[1], plugins=[Journal(".trainhooks")])
    run_command("trainhooks replay .trainhooks --surviving-line -p tests.relay.test_jobs:Again -o job=new")
    assert json.loads(Path("past").read_text().splitlines()[-1]) == ["new", None, [[2, 2], [3, 3]]]


class Again(Relay):
    def __init__(self, job):
        super().__init__(Historian, {"path": "past", "job": job, "rewind": "fork"})


def test_the_printed_command_works_after_the_folder_was_deleted(caplog):
    Path("sink.fail").touch()
    relay = Relay(Sink, {"path": "sink"}, deadline=0, start_timeout=60)
    train(Hooks([relay]), each=lambda iteration: iteration == 2 and shutil.rmtree(".trainhooks"))
    os.remove("sink.fail")
    run_command(printed_command(caplog))
    assert Path("sink").read_text().count("batch loss") == 6


def test_a_resume_under_another_name_starts_a_new_job():
    relays = [Relay(Recorder) for _ in range(3)]
    _, checkpoints = fit(1, plugins=relays[:1], name="a")
    fit(2, checkpoint=checkpoints[1], plugins=relays[1:2], name="a")
    fit(2, checkpoint=checkpoints[1], plugins=relays[2:], name="b")
    assert relays[0].job == relays[1].job != relays[2].job


class Other(Relay):
    pass


def test_relays_share_a_file_that_may_be_deleted_and_a_subclasss_own_params_reach_its_helper_alone():
    live, first, second = (
        Recorder(),
        Relay(Sink, {"path": "a"}),
        Other("tests.relay.sinks:Twin", {"path": "b"}),
    )

    def each(iteration):
        if iteration == 2:
            wait_until(lambda: all(os.path.exists(name) for name in "ab"))
            first.on_params(live.runs[0], {"own": 1})
            shutil.rmtree(".trainhooks")

    train(Hooks([live, first, second]), each=each)
    assert first.path.samefile(second.path)
    heard = Path("a").read_text().splitlines()
    heard.remove("e1 i2 params own=1")
    assert heard == Path("b").read_text().splitlines() == live.trace()


def test_a_relays_job_is_the_runs_unless_one_is_stored():
    run, _ = fit(1, plugins=[first := Relay(Recorder)])
    assert first.job == run.job_id
    stored = Relay(Recorder)
    stored.load_state_dict({"version": 1, "job": "older"})
    fit(1, plugins=[stored])
    assert stored.job == "older"


KILLED = """
import json, os, pathlib
from tests.relay.sinks import Sink
from trainhooks import Hooks, Relay

hooks = Hooks([Relay(Sink, {"path": "sink"}, deadline=600, start_timeout=60)])
with hooks.loop() as loop:
    for number in loop.iterations([1, 2]):
        loop.log_metrics({"loss": number})
    pathlib.Path("state.json").write_text(json.dumps(hooks.state_dict()))
    os.kill(os.getpid(), 9)
"""


def test_a_resume_takes_over_from_a_helper_that_hangs_and_delivers_in_order():
    Path("sink.hang").touch()
    subprocess.run([sys.executable, "-c", KILLED], check=False)
    old_helper = psutil.Process(json.loads(Path("sink.built").read_text())["pid"])
    try:
        state = json.loads(Path("state.json").read_text())
        state["progress"]["epoch_finished"] = False
        fit(3, checkpoint=state, plugins=[Relay(Sink, {"path": "next"}, deadline=90)])
        assert not is_running(old_helper)
    finally:
        os.remove("sink.hang")
    heard = [
        line.split()[-1] for line in Path("next").read_text().splitlines() if "loss" in line or "run_" in line
    ]
    assert [word for word in heard if word != "fit"][:3] == ["loss=1", "loss=2", "interrupted"]
    assert heard[-2:] == ["loss=3", "completed"]


def test_an_evaluation_beside_a_fit_leaves_that_fits_helper_alone(caplog):
    hooks = Hooks([Relay(Sink, {"path": "fit"}, deadline=90)])
    with hooks.loop() as loop:
        for number in loop.iterations([1, 2]):
            loop.log_metrics({"loss": number})
            if number == 1:
                evaluate(hooks.state_dict(), 0.5, [Relay(Sink, {"path": "test"}, deadline=90)])
    assert [Path(name).read_text().count("loss=") for name in ("fit", "test")] == [2, 0]
    assert caplog.messages == []


def test_a_name_as_it_was_written_wins_and_each_series_keeps_its_chart_in_a_resume():
    def log(hooks, *names):
        with hooks.loop() as loop:
            for name in names:
                loop.log_metrics({name: len(name)})
            list(loop.iterations(range(2)))
        hooks.load_state_dict(hooks.state_dict())

    hooks = Hooks([Relay(Namer, deadline=90)])
    log(hooks, "a", "train/a", "b")
    log(hooks, "train/b", "a")
    assert Path("names").read_text().split() == [
        *("train/a_=1", "train/a=7", "train/b=1"),
        *("train/train/b=7", "train/a_=1"),
    ]
