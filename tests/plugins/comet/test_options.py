"""What `Comet` settles without opening anything."""

import json
import os
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from tests.support.processes import run_python
from tests.support.tracking import API_KEY
from trainhooks import ConfigError, Hooks
from trainhooks.plugins.comet import Comet


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({"api_key": API_KEY}, "online"),
        ({"save_dir": "runs"}, "offline"),
        ({"api_key": API_KEY, "save_dir": "runs"}, "online"),
        ({"api_key": API_KEY, "save_dir": "runs", "online": False}, "offline"),
    ],
)
def test_mode_name_and_version_open_nothing(options, mode):
    comet = Hooks([Comet(experiment_name="first", **options)]).plugin("comet")
    assert (comet.mode, comet.name, len(comet.version)) == (mode, "first", 32)
    comet.name = "second"
    assert (comet.name, comet.version) == ("second", comet.version)
    assert os.listdir() == []
    assert API_KEY not in repr(comet) + str(comet.state_dict())


PLACES = {
    ".env": "COMET_API_KEY='{}'\n",
    "chosen/.comet.config": "[comet]\napi_key = {}\n",
    ".comet.config": "[comet_logging]\nconsole=info\n[comet]\n# api_key = old\napi_key={} # mine\r\n",
    "home/.comet.config": "[comet]\napi_key = {}\n",
}


@pytest.mark.slow
def test_the_key_is_found_where_the_sdk_finds_it(monkeypatch):
    monkeypatch.setenv("HOME", os.path.abspath("home"))
    monkeypatch.setenv("COMET_CONFIG", "chosen")
    monkeypatch.setenv("COMET_API_KEY", "environment")
    for index, (place, text) in enumerate(PLACES.items()):
        Path(place).parent.mkdir(exist_ok=True)
        Path(place).write_text(text.format(f"key{index}"))
    script = f"""
import os, comet_ml
from trainhooks.plugins.comet import Comet
for place in [None, *{list(PLACES)}]:
    print(comet_ml.get_config("comet.api_key"), Comet().options_for_helper()["api_key"])
    os.remove(place) if place else os.environ.pop("COMET_API_KEY")
"""
    expected = [f"{key} {key}" for key in ("environment", "key0", "key1", "key2", "key3")]
    assert run_python("-c", script).stdout.splitlines() == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_saved_on_windows(encoding):
    Path(".comet.config").write_text("[comet]\r\napi_key = abc\r\nworkspace = café\r\n", encoding=encoding)
    assert Comet().options_for_helper().items() >= {"api_key": "abc", "workspace": "café"}.items()


def test_an_explicit_key_wins_over_the_environments_which_wins_over_the_checkpoints(monkeypatch):
    def version(**options):
        comet = Comet(save_dir="runs", **options)
        comet.load_state_dict({"version": 1, "job": "c" * 32})
        return comet.version

    assert version() == "c" * 32
    monkeypatch.setenv("COMET_EXPERIMENT_KEY", "e" * 32)
    assert version() == "e" * 32
    assert version(experiment_key="x" * 32) == "x" * 32


def test_rest_api_key_is_explained(caplog):
    Comet(save_dir="runs", rest_api_key="swordfish")
    assert "no longer needed" in caplog.text
    assert "swordfish" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "API key to log online.*or a folder"),
        ({"online": True, "save_dir": "runs"}, "needs an API key"),
        ({"online": False, "api_key": API_KEY}, "needs a folder"),
        ({"save_dir": "runs", "experiment_key": "short"}, "32 to 50"),
        ({"save_dir": "runs", "tags": "one"}, "must be a list"),
        ({"save_dir": "runs", "online": "no"}, "true or false"),
        ({"save_dir": "runs", "rate_limit": -1}, "0 or more"),
        ({"save_dir": "runs", "sdk_options": {"name": "x"}}, "experiment_name="),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Comet(**options)


def test_hydras_containers_and_yamls_numbers_are_taken():
    text = "{save_dir: runs, experiment_name: 2024, tags: [a, 0.1], sdk_options: {log_graph: true}}"
    options = Comet(**OmegaConf.create(text)).options_for_helper()
    assert (options["experiment_name"], options["tags"]) == ("2024", ["a", "0.1"])
    assert json.dumps(options["sdk_options"]) == '{"log_graph": true}'
