"""Checkpoints are made here, and one new process resumes from them all."""

import re

import pytest

from tests.support.frameworks import DRIVERS, Job
from tests.support.outline import outline
from tests.support.plugins import Counter
from tests.support.processes import call_forked
from trainhooks import Hooks
from trainhooks.testing import Recorder

pytestmark = pytest.mark.slow


class Other(Counter):
    pass


# name: (how the first run saves, its plugins, which of its checkpoints, the resumed run, the count restored)
CASES = {
    "at an epoch boundary": ({"save": "epoch"}, [Counter], 0, "( [ 4 5 6 val ] completed )", 3),
    "inside an epoch": ({"save": 2}, [Counter], 1, "( [ 5 6 val ] completed )", 4),
    "at an epoch's last batch": ({"save": 3}, [Counter], 0, "( [ val ] [ 4 5 6 val ] completed )", 3),
    "with accumulation": ({"save": "epoch", "accumulate": 3}, [Counter], 0, "( [ 4 5 6 val ] completed )", 3),
    "made with other plugins": ({"save": "epoch"}, [Other], 0, "( [ 4 5 6 val ] completed )", 0),
    "made without trainhooks": ({"save": "epoch"}, None, 0, "( [ 4 5 6 val ] completed )", 0),
}
# A plain loop has no counters of its own.
DIFFERENT = {("loop", "made without trainhooks"): None}
PAIRS = [
    (framework, case) for framework in DRIVERS for case in CASES if DIFFERENT.get((framework, case), True)
]


def by_step(path):
    return [int(number) for number in re.findall(r"\d+", path.name)]


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    plan = []
    for framework, case in PAIRS:
        settings, plugins, index, *_ = CASES[case]
        job = Job(tmp_path_factory.mktemp("first"), **settings)
        DRIVERS[framework](plugins and Hooks([plugin() for plugin in plugins]), job).train()
        checkpoint = sorted(job.folder.iterdir(), key=by_step)[index]
        plan.append([framework, str(checkpoint), job.accumulate])
    return dict(zip(PAIRS, call_forked(resume_all, tmp_path_factory.mktemp("second"), plan), strict=True))


@pytest.mark.parametrize(("framework", "case"), PAIRS)
def test_a_new_process_goes_on_where_the_checkpoint_was_made(framework, case, resumed):
    *_, expected, count = CASES[case]
    expected = DIFFERENT.get((framework, case), expected)
    assert resumed[framework, case] == {"outline": expected, "resumed": True, "count": count, "last epoch": 2}


def resume_all(folder, plan):
    outcomes = []
    for framework, checkpoint, accumulate in plan:
        recorder, counter = Recorder(), Counter()
        DRIVERS[framework](Hooks([recorder, counter]), Job(folder, accumulate=accumulate)).train(checkpoint)
        outcomes.append(
            {
                "outline": outline(recorder),
                "resumed": recorder.runs[0].resumed,
                "count": counter.count_at_start,
                "last epoch": recorder.events[-1].epoch,
            }
        )
    return outcomes
