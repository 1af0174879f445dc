import os

import pytest

from tests.support.comet_standin import CometStandIn


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server(monkeypatch):
    with CometStandIn(retry_after=0.2) as stand_in:
        monkeypatch.setenv("COMET_URL_OVERRIDE", stand_in.url)
        assert "COMET_API_KEY" not in os.environ
        yield stand_in
