"""Trains on two Ray Train workers from one stream, with Comet and gc active.

    python examples/ray_train.py [FOLDER]

It needs `trainhooks[ray,comet]` and `ray[train]`, but no account and no network. The data, the
checkpoints and the Comet archive go to FOLDER.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model

from trainhooks import Hooks
from trainhooks.plugins.comet import Comet


def write_data(folder: Path) -> None:
    """Three clouds of points, one class to a file, in files of uneven size."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for label, rows in enumerate([300, 200, 140]):
        points = random.normal(3 * np.eye(3)[label], 1, (rows, 3)).astype(np.float32)
        pq.write_table(pa.table({"x": list(points), "label": [label] * rows}), folder / f"{label}.parquet")


def train(config: dict[str, str]) -> None:
    """Runs on each worker. The stream finds the worker's rank and gives it its own rows."""
    hooks = Hooks([Comet(save_dir=config["comet"], online=False), "gc", "huggingface"], params={"lr": 0.1})
    batches = hooks.read_dataset(config["data"], batch_size=32, shuffle=True).to_torch()
    torch.manual_seed(0)
    model = prepare_model(torch.nn.Linear(3, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    parts = {"model": model, "optimizer": optimizer, "hooks": hooks}

    if checkpoint := ray.train.get_checkpoint():  # Ray Train has restarted the workers
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(Path(folder) / "state.pt").items():
                parts[name].load_state_dict(state)

    with hooks.loop() as loop:
        for _ in loop.epochs(3):
            rows = 0
            for batch in loop.iterations(batches):
                loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                loop.log_metrics({"loss": loss})
                rows += len(batch["label"])
            with tempfile.TemporaryDirectory() as folder:
                torch.save(
                    {name: part.state_dict() for name, part in parts.items()}, Path(folder) / "state.pt"
                )
                checkpoint = ray.train.Checkpoint(folder) if loop.run.rank == 0 else None
                ray.train.report({"loss": loss.item(), "rows": rows}, checkpoint)


def main(folder: Path) -> None:
    write_data(folder / "data")
    ray.init(num_cpus=2, include_dashboard=False)
    result = TorchTrainer(
        train,
        train_loop_config={"data": str(folder / "data"), "comet": str(folder / "comet")},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(folder / "checkpoints")),
    ).fit()
    print(
        f"Last loss {result.metrics['loss']:.3f}, from {result.metrics['rows']} rows an epoch on each worker."
    )
    print(f"The Comet archive is in {folder / 'comet'}.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/ray_train").resolve())
