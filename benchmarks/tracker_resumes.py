"""What each tracker holds after 30 exact resumes, each from behind the last logged point."""

import contextlib
import os
import tempfile

from benchmarks.harness import table, target
from tests.journal.jobs import fit
from tests.support import readers
from tests.support.comet_standin import CometStandIn
from tests.support.tracking import API_KEY
from tests.support.wandb_standin import WandBStandIn
from trainhooks.plugins.comet import Comet
from trainhooks.plugins.mlflow import MLflow
from trainhooks.plugins.tensorboard import TensorBoard
from trainhooks.plugins.wandb import WandB

RESUMES, STRIDE, REPEATED = 30, 100, 40


def run_job():
    """Four of five runs lose their helpers at the crash, and leave their events to a later run."""
    checkpoint = None
    for number in range(RESUMES + 1):
        deadline = 0 if number % 5 else 600
        plugins = [tracker(deadline=deadline) for tracker in (Comet, TensorBoard, MLflow, WandB)]
        saved_at = (number + 1) * STRIDE
        run, checkpoints = fit(
            saved_at + REPEATED, checkpoint=checkpoint, crash=number < RESUMES, plugins=plugins
        )
        checkpoint = checkpoints[saved_at]
    return run


def main():
    with CometStandIn() as comet, WandBStandIn() as wandb, tempfile.TemporaryDirectory() as folder:
        os.environ.update(COMET_URL_OVERRIDE=comet.url, COMET_API_KEY=API_KEY)
        os.environ.update(WANDB_BASE_URL=wandb.url, WANDB_API_KEY=readers.WANDB_KEY, WANDB_MODE="online")
        with contextlib.chdir(folder):
            run = run_job()
            client = readers.mlflow_client()
            histories = [
                client.get_metric_history(one.info.run_id, "train/loss") for one in client.search_runs(["0"])
            ]
            board = readers.tensorboard_run(f"tensorboard/{run.job_id}").Scalars("train/loss")
        steps = {
            "comet": [[step for step, _ in one.series("train/loss")] for one in comet.runs.values()],
            "tensorboard": [[point.step for point in board]],
            "mlflow": [[point.step for point in history] for history in histories],
            "wandb": [[step for step, _ in one.series("train/loss")] for one in wandb.runs.values()],
        }
    rows = [[name, len(runs), sum(map(len, runs)), len(set().union(*runs))] for name, runs in steps.items()]
    table(
        f"{run.iteration:,} iterations in {RESUMES + 1} runs",
        ["tracker", "runs", "points", "different steps"],
        rows,
    )
    wrong = sum(row[1:] != [1, run.iteration, run.iteration] for row in rows)
    target("trackers that do not hold each point once", wrong, at_most=0)


if __name__ == "__main__":
    main()
