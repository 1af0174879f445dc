import json

import datasets
import pytest

from tests.streams.released_jobs import FOLDER, JOBS, rest_of


@pytest.mark.parametrize("name", JOBS)
def test_a_position_saved_by_the_first_release_gives_the_rows_that_it_gave_there(name):
    if name.startswith("filtered") and datasets.__version__ < "5":
        pytest.skip("that release needed datasets 5, whose steps have other settings")
    saved = json.loads((FOLDER / "positions.json").read_text())[name]
    assert rest_of(name, saved["state"]) == saved["rest"]
