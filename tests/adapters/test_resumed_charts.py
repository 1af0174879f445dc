"""An exact resume of an ordinary job leaves a tracker with the charts of the unbroken run."""

import json
from pathlib import Path

import pytest

from tests.relay.sinks import Historian
from tests.support.ordinary import Ordinary, train
from trainhooks import Relay

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("in_empty_folder"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.mark.parametrize("framework", ["loop", "ignite", "lightning", "transformers"])
def test_repeated_iterations_add_no_point_and_no_run(framework, tmp_path):
    def tracker():
        return Relay(Historian, {"path": "past", "rewind": "auto"}, deadline=90)

    job = Ordinary(tmp_path, epochs=2, save=1 if framework in ("lightning", "transformers") else 3)
    whole = train(framework, job, tracker())
    for iteration in (6, 9):
        train(framework, job, tracker(), resume=whole.checkpoints[iteration])
    first, *resumes = map(json.loads, Path("past").read_text().splitlines())
    assert first[2]
    assert resumes == [["job", None, []]] * 2
