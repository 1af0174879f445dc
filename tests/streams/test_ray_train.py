"""The Ray Train example, run as a user runs it."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_train.py"


@pytest.mark.slow
def test_two_workers_train_from_one_stream(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE, tmp_path], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "from 320 rows an epoch on each worker" in done.stdout

    (archive,) = (tmp_path / "comet").glob("*.zip")
    messages = map(json.loads, zipfile.ZipFile(archive).read("messages.json").splitlines())
    metrics = [message["payload"]["metric"] for message in messages if message["type"] == "metric_msg"]
    losses = {
        metric["step"]: metric["metricValue"] for metric in metrics if metric["metricName"].endswith("loss")
    }
    assert sorted(losses) == list(range(1, 31))
    assert losses[30] < losses[1] / 2

    saved = torch.load(max(tmp_path.rglob("state.pt")), weights_only=True)
    position = saved["hooks"]["plugins"]["huggingface"]["streams"]["default"]
    assert (position["pass"], position["batches"], position["ranks"]) == (2, 10, 2)
