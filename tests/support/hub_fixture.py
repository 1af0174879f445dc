"""For the conftest of each folder whose tests read data."""

import datasets
import huggingface_hub.file_download
import pytest

from tests.support.hub_standin import HubStandIn
from trainhooks.plugins.huggingface._io import http

datasets.disable_progress_bars()
datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # five seconds after every shuffled pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty stand-in Hub that the real client talks to, with short waits between attempts."""
    with HubStandIn({}) as stand_in:
        url = stand_in.url
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        for module in (huggingface_hub.constants, huggingface_hub.file_download):  # a copy, before 1.0
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "hub-assets"))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(
            datasets.config, "HUB_DATASETS_URL", url + "/datasets/{repo_id}/resolve/{revision}/{path}"
        )
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(http, "FIRST_WAIT", 0.001)
        yield stand_in
