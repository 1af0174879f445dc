"""The example project logs the same through `HooksLogger` as through Lightning's own `CometLogger`."""

import collections
from pathlib import Path

import pytest

from tests.project.test_docs import ROOT
from tests.support.processes import run_forked
from tests.support.tracking import API_KEY

pytestmark = pytest.mark.slow

PROJECT = ROOT / "examples/lightning-cli"
FIT_RESUME_TEST = f"""
import runpy, sys
main, config = runpy.run_path({str(PROJECT / "train.py")!r})["main"], sys.argv.pop()
common = ["--config", config, "--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
main(["fit", *common])
main(["fit", *common, "--trainer.max_epochs=3", "--ckpt_path=checkpoints/last.ckpt"])
main(["test", *common, "--ckpt_path=checkpoints/last.ckpt"])
"""


def test_fit_resume_and_test_log_the_same_names_and_values(server, tmp_path, monkeypatch):
    monkeypatch.setenv("COMET_API_KEY", API_KEY)
    found = {}
    for config in ("before.yaml", "config.yaml"):
        (tmp_path / config).mkdir()
        run_forked("-c", FIT_RESUME_TEST, PROJECT / config, cwd=tmp_path / config)
        runs, metrics = list(server.runs.values()), collections.defaultdict(list)
        server.runs.clear()
        for point in (point for run in runs for point in run.metrics):
            metrics[point.name].append(pytest.approx(point.value) if config == "before.yaml" else point.value)
        params = {name: runs[0].params[name] for name in ("width", "lr", "batch_size")}
        metrics.pop("process duration", None)  # the SDK's own
        images = [asset.content for run in runs for asset in run.assets if asset.type == "image"]
        found[config] = dict(metrics), params, images
    assert found["config.yaml"] == found["before.yaml"]
    assert {name: len(values) for name, values in metrics.items()} == {
        "train/loss": 9,
        "lr-Adam": 9,
        "val/acc": 3,
        "test/acc": 1,
    }
    assert (len(runs), len(images)) == (1, 3)  # here the three commands share one experiment


def test_only_the_loggers_lines_differ():
    before, after = (Path(PROJECT, name).read_text() for name in ("before.yaml", "config.yaml"))
    assert before.partition("  logger:\n")[0] == after.partition("  logger:\n")[0] != before
