"""What the scripts share: an ordinary job's data and model, and the troubles that the tests ask for.

Only with `--attach` does a script know of trainhooks.
"""

import argparse
import os
import signal
import time

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="weights")
parser.add_argument("--attach", nargs="*", help="attach hooks with these plugins")
parser.add_argument("--trouble", default="", help="SIGTERM@N or SIGKILL@N, at this process's Nth batch")
parser.add_argument("--folds", type=int, default=1)
parser.add_argument("--package", default="lightning.pytorch")
parser.add_argument("--strategy", default="auto")
parser.add_argument("--resume", help="keep checkpoints of its own, and go on from this one")
parser.add_argument("--patience", type=int)
options, other_arguments = parser.parse_known_args()


class Rows(torch.utils.data.Dataset):
    def __init__(self, count):
        self.inputs = torch.randn(count, 4)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return {"x": self.inputs[index] + torch.randn(4) / 10, "labels": self.inputs[index].sum(0, True)}


class Net(torch.nn.Module):
    batches = 0

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))

    def forward(self, x, labels):
        if self.training:
            Net.batches += 1
            make_trouble(Net.batches)
        return {"loss": torch.nn.functional.mse_loss(self.layers(x), labels)}


def make_trouble(batch):
    name, _, at = options.trouble.partition("@")
    if name and os.environ.get("LOCAL_RANK", "0") == "0":
        if batch == int(at):
            os.kill(int(os.environ["SUPERVISOR"]), signal.Signals[name])
        if batch >= int(at):  # as a real step would, it gives the news time to arrive
            time.sleep(200 if name == "SIGKILL" else 0.25)


def own_hooks():
    from trainhooks import Hooks

    return Hooks(options.attach, options={"journal": {"directory": f"{options.out}-journals"}})


def finish(model, fold=0):
    if os.environ.get("LOCAL_RANK", "0") == "0":
        torch.save(model.state_dict(), f"{options.out}-{fold}.pt")
        print("batches", Net.batches)
