"""`first-release/` holds what version 0.1.0 wrote: a journal, and the checkpoint of iteration 4 of 6."""

import json
import shutil
from itertools import takewhile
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


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_its_checkpoints_resume_with_every_plugins_state(framework, tmp_path):
    counter, recorder, stopper, board = (
        Counter(),
        Recorder(),
        EarlyStop("accuracy", mode="max"),
        TensorBoard(),
    )
    load, loaded = board.load_state_dict, []
    board.load_state_dict = lambda state: (load(state), loaded.append((state["job"], stopper.state_dict())))
    hooks = Hooks([counter, stopper, board, recorder])
    DRIVERS[framework](hooks, Job(tmp_path)).train(STORED / framework / "checkpoint")
    assert (outline(recorder), counter.count_at_start) == ("( [ 5 6 val ] completed )", 4)
    ((job, stopper_state),) = loaded
    assert (board.job, stopper_state["best"]) == (job, 4.25)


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


def test_every_line_of_its_public_surface_stands_or_has_gained_optional_arguments():
    current = STORED.with_name("public-surface.txt").read_text().splitlines()

    def stands(line):
        name, is_version, number = line.partition(".version = ")
        if is_version:  # a format's may rise
            return any(f"{name}.version = {later}" in current for later in range(int(number), 100))
        return line in current or any(extends(now, line) for now in current)

    def extends(now, old):
        """New arguments have defaults, and follow the positional ones."""
        (name, _, arguments), (old_name, _, old_arguments) = (one[:-1].partition("(") for one in (now, old))
        arguments, old_arguments = arguments.split(", "), [one for one in old_arguments.split(", ") if one]
        positional = list(takewhile("*".__ne__, old_arguments))
        return (
            name == old_name
            and arguments[: len(positional)] == positional
            and set(old_arguments) <= set(arguments)
            and all("=" in one or one == "*" for one in set(arguments) - set(old_arguments))
        )

    assert [
        line for line in (STORED / "public-surface.txt").read_text().splitlines() if not stands(line)
    ] == []
