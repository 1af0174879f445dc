"""Runs examples/pretrain.py's jobs in forked processes, so that the libraries are imported only once."""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch

from examples import pretrain
from tests.support.gpt2 import gpt2_folder
from trainhooks import Hooks, hookimpl


class Witness:
    all_ranks = True

    def __init__(self, folder, kill_at):
        self.folder, self.kill_at = folder, kill_at

    @hookimpl
    def on_batch(self, run, batch):
        with open(self.folder / f"rows-{run.rank}.jsonl", "a") as file:
            print(json.dumps([run.step, batch["input_ids"].tolist()]), file=file)

    @hookimpl
    def on_iteration_end(self, iteration):
        if iteration == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


def one_rank(folder, rank, ranks, steps, kill_at):
    if ranks > 1:
        store = f"file://{folder}/store-{steps}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    hooks = Hooks(["huggingface", Witness(folder, kill_at)])
    pretrain.pretrain(hooks, folder.parent, folder, tokenizer, steps, length=8, width=4, save_every=5)


def job(folder, ranks, steps, kill_at=None):
    folder.mkdir(exist_ok=True)
    start = multiprocessing.get_context("fork").Process
    processes = [start(target=one_rank, args=(folder, at, ranks, steps, kill_at)) for at in range(ranks)]
    for process in processes:
        process.daemon = True
        process.start()
    for process in processes:
        process.join(120)
        assert process.exitcode == (-signal.SIGKILL if kill_at else 0)


if __name__ == "__main__":
    import datasets  # noqa: F401

    root = Path(sys.argv[1])
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much more of torch
    tokenizer = pretrain.AutoTokenizer.from_pretrained(gpt2_folder())
    pretrain.write_sources(root)
    job(root / "unbroken", 1, 28)
    job(root / "killed", 1, 28, kill_at=13)
    job(root / "killed", 1, 28)
    job(root / "moved", 2, 23)
    os.link(root / "moved/checkpoint.pt", root / "two-ranks.pt")
    job(root / "moved", 1, 25)
    job(root / "moved", 4, 28)
