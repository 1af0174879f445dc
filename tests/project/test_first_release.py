"""What earlier releases wrote in a `Job` of 6 iterations.

`first-release/` holds a journal and the checkpoint of iteration 4 from commit db111a6, and `release-34fb527/`
that checkpoint from commit 34fb527.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.frameworks import DRIVERS, Job
from tests.support.outline import outline
from tests.support.plugins import Counter
from tests.support.tracking import delivery_of, recorded, run_command
from trainhooks import Hooks
from trainhooks.plugins.early_stop import EarlyStop
from trainhooks.plugins.tensorboard import TensorBoard
from trainhooks.testing import Recorder

STORED = Path(__file__).with_name("first-release")
FRAMEWORKS = ["loop", "ignite", "lightning", "transformers"]

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def resume(checkpoint, folder, name=None):
    counter = Counter()
    recorder = Recorder()
    stopper = EarlyStop("accuracy", mode="max")
    board = TensorBoard()
    load = board.load_state_dict
    loaded = []
    board.load_state_dict = lambda state: (load(state), loaded.append((state["job"], stopper.state_dict())))
    hooks = Hooks([counter, stopper, board, recorder], name=name)
    job = Job(folder)
    DRIVERS[checkpoint.parent.name](hooks, job).train(checkpoint)
    assert (outline(recorder), counter.count_at_start) == ("( [ 5 6 val ] completed )", 4)
    ((tracker_job, stopper_state),) = loaded
    assert (board.job, stopper_state["best"]) == (tracker_job, 4.25)
    return hooks, job


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_its_checkpoints_resume_with_every_plugins_state(framework, tmp_path):
    resume(STORED / framework / "checkpoint", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "job_id"),
    [
        ("loop", "bbb7cec7"),
        ("ignite", "10801648"),
        ("monai", "4322b7db"),
        ("lightning", "463f91ed"),
        ("pytorch_lightning", "9364e517"),
        ("transformers", "dfaa9983"),
    ],
)
def test_checkpoints_of_34fb527_go_on_with_their_job_at_the_next_row(framework, job_id, tmp_path):
    hooks, job = resume(STORED.with_name("release-34fb527") / framework / "checkpoint", tmp_path, "stored")
    assert hooks.state_dict()["job"][0].startswith(job_id)
    assert job.losses == [0.765625, 5.94140625]  # as in an unbroken run


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_its_journals_replay_whole(framework):
    path = STORED / framework / "journal.jsonl"
    recorder = recorded(path)
    assert [event.name for event in recorder.events] == [
        json.loads(line)["event"] for line in path.read_text().splitlines()
    ]
    assert recorder.series("loss")[:3] == [(1, 4.0), (2, 9.0), (3, 12.25)]
    assert outline(recorder) == "( [ 1 2 save 3 val ] [ 4 save 5 6 save val ] completed )"


@pytest.mark.slow
def test_a_delivery_that_it_left_unfinished_is_finished(tmp_path):
    shutil.copytree(STORED / "loop", tmp_path, dirs_exist_ok=True)
    run_command(delivery_of("journal.jsonl")["command"])
    assert delivery_of("journal.jsonl")["done"]
