"""Reads back what a tracker was given, with that tool's own reader."""

import csv
import io
import json
import os
from pathlib import Path

from tests.support.processes import run_python
from tests.support.tracking import API_KEY
from tests.support.wandb_standin import API_KEY as WANDB_KEY


def sync_wandb(**environment):
    """Send the offline runs to the stand-in that `WANDB_BASE_URL` names."""
    environment = {**os.environ, "WANDB_API_KEY": WANDB_KEY, **environment}
    assert environment["WANDB_BASE_URL"].startswith("http://127.0.0.1:")
    run_python("-m", "wandb", "sync", *sorted(Path("wandb").glob("offline-run-*")), env=environment)


def upload_comet(folder="runs"):
    archives = sorted(Path(folder).glob("*.zip"))
    run_python(
        "-m", "comet_ml.scripts.comet", "upload", *archives, env={**os.environ, "COMET_API_KEY": API_KEY}
    )


def mlflow_client(path="mlflow.db"):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{os.path.abspath(path)}")


def tensorboard_run(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0, "tensors": 0}).Reload()


# Each of these returns the images and the tables of these names, as lists of (step, bytes) and (step, rows).


def from_comet(key, image, table):
    script = f"""
import comet_ml, json
experiment = comet_ml.API("{API_KEY}").get_experiment_by_key("{key}")
assets = [*experiment.get_asset_list("image"), *experiment.get_asset_list("asset")]
print(json.dumps([(a["fileName"], a["step"], experiment.get_asset(a["assetId"]).hex()) for a in assets]))
"""
    assets = sorted(json.loads(run_python("-c", script).stdout))
    images, tables = (
        [(step, bytes.fromhex(data)) for name, step, data in assets if name == wanted]
        for wanted in (image, f"{table}.csv")
    )
    return images, [(step, list(csv.reader(io.StringIO(data.decode())))) for step, data in tables]


def from_tensorboard(folder, image, table):
    from tensorboard.util.tensor_util import make_ndarray

    board = tensorboard_run(folder)
    tables = [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in board.Tensors(table)]
    return (
        [(event.step, event.encoded_image_string) for event in board.Images(image)],
        [(step, [[cell.decode() for cell in row] for row in rows]) for step, rows in tables],
    )


def from_mlflow(job, image, table):
    client = mlflow_client()
    (run,) = client.search_runs(["0"], f"tags.`trainhooks.job` = '{job}'")
    folder = Path(client.download_artifacts(run.info.run_id, ""))
    files = (folder / "images").glob(f"{image.replace('/', '~')}+step+*.png")
    tables = []
    for listed in json.loads(run.data.tags["mlflow.loggedArtifacts"]):
        frame = client.load_table("0", listed["path"], run_ids=[run.info.run_id])
        step = int(listed["path"].removeprefix(f"{table}/step-").partition("-")[0])
        tables.append((step, [list(frame.columns), *frame.astype(str).to_numpy().tolist()]))
    return sorted((int(file.name.split("+")[2]), file.read_bytes()) for file in files), tables


def from_wandb(run, image, table):
    """`run` is the stand-in's record of what W&B's own uploader has read and sent."""
    tables = [(step, json.loads(run.files[value["path"]])) for step, value in run.series(table)]
    return (
        [(step, run.files[value["path"]]) for step, value in run.series(image)],
        [
            (step, [read["columns"], *([str(c) for c in row] for row in read["data"])])
            for step, read in tables
        ],
    )
