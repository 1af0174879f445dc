"""Journals, delivery files and a relay's state as commit 34fb527 wrote them.

`forked` crashed at iteration 5, went on from 3 with losses higher by 100 in a Comet fork, and was tested.
`half-delivered` was killed at 6, when TensorBoard had been given the metrics up to 3.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.readers import tensorboard_run
from tests.support.tracking import archived, delivery_of, run_command
from trainhooks import Hooks, hookimpl, read_history, replay
from trainhooks.plugins.comet import Comet
from trainhooks.plugins.tensorboard import TensorBoard

STORED = Path(__file__).parents[1] / "project" / "release-34fb527" / "trackers"
FORK = "ac1890e2f0392f9c417a024da4a87e32"


def go_on(plugin, until):
    hooks = Hooks([plugin], name="baseline")
    state = json.loads(Path("state.json").read_text())
    state["progress"]["epoch_finished"] = False
    hooks.load_state_dict(state)
    with hooks.loop() as loop:
        for iteration in loop.iterations(range(1, until + 1)):
            loop.log_metrics({"loss": iteration, "train/lr": 0.5})


def test_a_job_with_a_resume_and_artifacts_opens_whole():
    (history,) = read_history(STORED / "forked/journals")
    assert (history.name, history.status, history.params) == ("baseline", "completed", {"lr": 0.1})
    assert [value for _, value in history.series("loss")] == [1, 2, 3, 104, 105, 106]
    assert history.series("accuracy", "test") == [(6, 0.75)]

    class Notes(list):
        @hookimpl
        def on_artifact(self, path):
            self.append(Path(path).read_text())

    notes = Notes()
    for journal in sorted(STORED.glob("forked/journals/*.jsonl")):
        replay(journal, [notes])
    assert notes == ["at 2", "at 4", "at 104", "at 106"]


@pytest.mark.slow
def test_a_job_goes_on_in_its_fork_and_keeps_its_names():
    shutil.copytree(STORED / "forked", ".", dirs_exist_ok=True)
    go_on(comet := Comet(save_dir=".", deadline=90), 7)
    found = archived(*Path().glob("*.zip"))
    assert [one["offline_id"] for one in found["experiment"]] == [comet.version] == [FORK]
    assert [one["metric"]["metricName"] for one in found["metric_msg"]] == ["train/loss", "train/train/lr"]


@pytest.mark.slow
@pytest.mark.parametrize("by", ["command", "resume"])
def test_a_half_delivered_journal_is_finished(by):
    shutil.copytree(STORED / "half-delivered", ".", dirs_exist_ok=True)
    (journal,) = Path("journals").glob("*.jsonl")
    if by == "command":
        run_command(delivery_of(journal)["command"])
    else:
        go_on(TensorBoard(".", deadline=90), 8)
    (folder,) = Path("baseline").iterdir()
    board = tensorboard_run(folder)
    steps = list(range(1, 7 if by == "command" else 9))
    for name in ("train/loss", "train/train/lr"):
        assert [point.step for point in board.Scalars(name)] == steps
    assert [text.step for text in board.Tensors("train/note")] == [2, 4, 6]
    assert delivery_of(journal)["done"]
