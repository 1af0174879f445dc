import json

import datasets
import pytest

from tests.streams import released_mixes
from tests.streams.released_jobs import FOLDER, JOBS, rest_of


@pytest.mark.parametrize("name", JOBS)
def test_a_position_saved_by_the_first_release_gives_the_rows_that_it_gave_there(name):
    if name.startswith("filtered") and datasets.__version__ < "5":
        pytest.skip("that release needed datasets 5, whose steps have other settings")
    saved = json.loads((FOLDER / "positions.json").read_text())[name]
    assert rest_of(name, saved["state"]) == saved["rest"]


@pytest.mark.parametrize("name", released_mixes.JOBS)
def test_a_mixed_or_packed_position_on_virtual_ranks_gives_the_rows_that_it_gave_there(name):
    saved = json.loads(released_mixes.FILE.read_text())[name]
    for ranks in (1, 4):
        rest, states = released_mixes.steps(name, 12, ranks, saved["state"])
        assert json.loads(json.dumps(rest)) == saved["rest"]
        assert released_mixes.steps(name, 10, 2, states[1])[0] == rest[2:]
