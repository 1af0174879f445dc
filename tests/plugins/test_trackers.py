"""What holds for all four trackers: artifacts, names and axes."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image

from tests.journal.jobs import fit
from tests.support import readers
from tests.support.frameworks import DRIVERS, Job
from tests.support.plugins import Samples
from tests.support.tracking import API_KEY, delivery_of, helpers_of, is_running, run_command, wait_until
from trainhooks import Hooks
from trainhooks.plugins.comet import Comet
from trainhooks.plugins.mlflow import MLflow
from trainhooks.plugins.tensorboard import TensorBoard
from trainhooks.plugins.wandb import WandB

pytestmark = pytest.mark.slow

JOB = "j" * 32


def trackers(**options):
    options["deadline"] = 120
    others = [tracker(job=JOB, **options) for tracker in (TensorBoard, MLflow, WandB)]
    return [Comet(api_key=API_KEY, experiment_key=JOB, **options), *others]


def assert_samples(wandb_server, steps):
    readers.sync_wandb()
    names = "val/samples", "val/predictions"
    found = {
        "comet": readers.from_comet(JOB, *names),
        "tensorboard": readers.from_tensorboard(f"tensorboard/{JOB}", *names),
        "mlflow": readers.from_mlflow(JOB, *names),
        "wandb": readers.from_wandb(wandb_server.runs[JOB], *names),
    }
    for tracker, (images, tables) in found.items():
        pixels = [
            (step, Image.open(io.BytesIO(data)).convert("RGB").getpixel((0, 0))) for step, data in images
        ]
        assert pixels == [(step, (step, 0, 0)) for step in steps], tracker
        assert tables == [(step, [["stage", "batch"], ["val", "1"]]) for step in steps], tracker


class EvaluatingLoop(DRIVERS["loop"]):
    def follow_up(self, loop, validate, save):
        if validate:
            with loop.evaluation("val") as evaluation:
                list(evaluation.batches([0]))


@pytest.mark.parametrize("framework", sorted(DRIVERS.keys() - {"pytorch_lightning"}))
def test_one_plugins_samples_reach_every_tracker(framework, server, wandb_server, tmp_path, caplog):
    driver = EvaluatingLoop if framework == "loop" else DRIVERS[framework]
    driver(Hooks([Samples(), *trackers()], strict=True), Job(tmp_path)).train()
    assert "not delivered" not in caplog.text
    assert_samples(wandb_server, [3, 6])


KILLED = f"""
import sys
from pathlib import Path
from tests.support.plugins import Samples
from trainhooks import Hooks
from trainhooks.plugins.comet import Comet

options = dict.fromkeys(("tensorboard", "mlflow", "wandb"), {{"job": "{JOB}"}})
plugins = [Samples(), Comet(save_dir="runs", experiment_key="{JOB}"), *options]
with Hooks(plugins, options=options).loop() as loop:
    for epoch in loop.epochs(2):
        for _ in loop.iterations(range(3)):
            loop.log_metrics({{"loss": 1}})
        with loop.evaluation("val") as evaluation:
            list(evaluation.batches([0]))
        print(flush=True)
        input()
"""


def test_samples_survive_a_kill_of_training_and_of_its_helpers(server, wandb_server):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", KILLED], text=True, **pipes) as process:
        try:
            process.stdout.readline()
            # The first epoch is recorded as delivered, or lies in an unfinished offline run.
            journals = sorted(Path().glob("**/*.jsonl"))
            for journal in journals:
                if delivery_of(journal)["plugin"] in ("tensorboard", "mlflow"):
                    wait_until(lambda j=journal: delivery_of(j)["lines"] == j.read_bytes().count(b"\n"))
            wait_until(lambda: list(Path("wandb").glob("offline-run-*/files/media/table/*")))
            helpers = helpers_of(process.pid)
            for helper in helpers:
                helper.suspend()
            print(file=process.stdin, flush=True)
            process.stdout.readline()
        finally:
            family = psutil.Process(process.pid).children(recursive=True)
            for member in [process, *family]:
                member.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, family)))
    assert len(helpers) == len(journals) == 4
    for journal in journals:
        run_command(delivery_of(journal)["command"], cwd="/")
    readers.upload_comet()
    assert_samples(wandb_server, [3, 6])


def test_bare_names_steps_text_and_files(server, wandb_server, caplog):
    Path("weights.bin").write_bytes(b"\0\1")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    text, cell = "# <b>not</b> ``` markup", "=1+*1*<i>"
    hooks = Hooks(trackers(stage_prefix=False, axis="step"), name="first")
    with hooks.loop(optimizers=[optimizer]) as loop:
        for batch in loop.iterations(range(1, 7)):
            loop.log_metrics({"loss": batch})
            if batch % 3 == 0:
                optimizer.step()
        loop.log_metrics({"val/acc": 0.5}, stage="val")
        loop.log_text("notes", text)
        loop.log_table("cells", {"a": [cell, -1]})
        loop.log_file("../../model", "weights.bin")
    assert "not delivered" not in caplog.text
    assert "refused" not in caplog.text
    expected = {"loss": [(1, 3), (2, 6)], "val/acc": [(2, 0.5)]}

    comet = server.runs[JOB]
    assert {name: comet.series(name) for name in expected} == expected
    assert [(asset.name, asset.type, asset.step, asset.content) for asset in comet.assets] == [
        ("notes", "text-sample", 2, text.encode()),
        ("cells.csv", "asset", 2, f"a\r\n'{cell}\r\n-1\r\n".encode()),
        ("../../model/weights.bin", "asset", 2, b"\0\1"),
    ]

    from tensorboard.plugins.text.text_plugin import text_array_to_html
    from tensorboard.util.tensor_util import make_ndarray

    board = readers.tensorboard_run(f"tensorboard/{JOB}")
    assert {
        name: [(event.step, event.value) for event in board.Scalars(name)] for name in expected
    } == expected
    notes, cells = (
        text_array_to_html(make_ndarray(board.Tensors(n)[0].tensor_proto), True) for n in ("notes", "cells")
    )
    assert "# &lt;b&gt;not&lt;/b&gt; ``` markup" in notes
    assert "<p>=1+*1*&lt;i&gt;</p>" in cells
    assert [path.read_bytes() for path in Path(f"tensorboard/{JOB}").glob("**/weights.bin")] == [b"\0\1"]

    client = readers.mlflow_client()
    (run,) = client.search_runs(["0"])
    curves = {name: client.get_metric_history(run.info.run_id, name) for name in expected}
    assert {name: sorted((m.step, m.value) for m in curve) for name, curve in curves.items()} == expected
    files = {path.name: path.read_bytes() for path in Path(f"mlruns/0/{run.info.run_id}").glob("**/*.*")}
    assert (files["notes.txt"], files["weights.bin"]) == (text.encode(), b"\0\1")
    assert json.loads(files["cells.json"])["data"] == [[cell], [-1]]

    readers.sync_wandb()
    wandb = wandb_server.runs[JOB]
    assert {name: wandb.series(name, "step") for name in expected} == expected
    assert b"&lt;b&gt;not" in wandb.files[wandb.summary["notes"]["path"]]
    assert wandb.files[wandb.summary["../../model"]] == b"\0\1"

    assert {comet.others["Name"], run.info.run_name, wandb.fields["displayName"]} == {"first"}
    assert set(os.listdir()) <= {".trainhooks", "mlflow.db", "mlruns", "tensorboard", "wandb", "weights.bin"}


def crash_and_resume(make_trackers):
    """Loss 1 up to a crash at 6, then loss 2 from the checkpoint at 4, then loss 3 from the end of that."""
    _, first = fit(6, loss=lambda _: 1, crash=True, plugins=make_trackers())
    _, second = fit(5, checkpoint=first[4], loss=lambda _: 2, plugins=make_trackers())
    fit(6, checkpoint=second[5], loss=lambda _: 3, plugins=(last := make_trackers()))
    return last


SURVIVING_LINE = [(1, 1), (2, 1), (3, 1), (4, 1), (5, 2), (6, 3)]


@pytest.mark.parametrize("online", [True, False], ids=["online", "offline"])
def test_a_fork_holds_only_the_surviving_line_and_marks_the_old_run(
    online, server, wandb_server, monkeypatch, caplog
):
    options = {"rewind": "fork", "deadline": 120}
    if online:
        monkeypatch.setenv("WANDB_API_KEY", readers.WANDB_KEY)
    where = {"api_key": API_KEY} if online else {"save_dir": "runs"}
    comet, *_ = crash_and_resume(
        lambda: [Comet(experiment_key=JOB, **where, **options), WandB(job=JOB, **options)]
    )
    if not online:
        readers.upload_comet()
        readers.sync_wandb()
    key = comet.version
    assert server.runs.keys() == wandb_server.runs.keys() == {JOB, key}
    for runs in (server.runs, wandb_server.runs):
        assert runs[key].series("train/loss") == SURVIVING_LINE
        assert runs[JOB].series("train/loss") == [(step, 1) for step in range(1, 7)]
    assert (server.runs[JOB].tags, server.runs[JOB].others["superseded_by"]) == ({"superseded"}, key)
    old = wandb_server.runs[JOB]
    assert (old.fields["tags"], old.summary["superseded_by"]) == (["superseded"], key)
    assert "rewind=" not in caplog.text


def test_a_fork_in_mlflow():
    crash_and_resume(lambda: [MLflow(rewind="fork", deadline=120)])
    client = readers.mlflow_client()
    new, old = client.search_runs(["0"])
    points = client.get_metric_history(new.info.run_id, "train/loss")
    assert sorted((point.step, point.value) for point in points) == SURVIVING_LINE
    assert (old.data.tags["trainhooks.superseded_by"], old.info.run_name) == (
        new.info.run_id,
        new.info.run_name,
    )


def test_in_an_experiment_whose_key_was_given_one_warning_names_the_option(server, caplog):
    crash_and_resume(lambda: [Comet(api_key=API_KEY, experiment_key=JOB, deadline=120)])
    assert (len(server.runs), caplog.text.count('rewind="fork"')) == (1, 1)
