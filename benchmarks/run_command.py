"""What `trainhooks run` adds to a script's start, and to an iteration."""

import json
import subprocess
import sys
import tempfile
import time

from benchmarks.harness import interleave, table, target

COMMAND = [sys.executable, "-m", "trainhooks.cli", "run", "-p", "journal"]
ITERATIONS = 1500
# Importing Lightning takes seconds, and drifts by more than the target, so that time is left out.
# The command imports trainhooks in the middle of it, after torch. The script does that, so that it counts.
SCRIPT = f"""
import json, statistics, sys, time
left_out = -time.time()
import torch
left_out += time.time()
if sys.argv[1:] == ["command"]:
    import trainhooks.adapters._unedited.lightning
left_out -= time.time()
import lightning.pytorch as pl
left_out += time.time()
times = []

class Module(pl.LightningModule):
    def training_step(self, batch):
        times.append(time.time())

    def configure_optimizers(self):
        return None

trainer = pl.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
if sys.argv[1:] == ["attach"]:
    from trainhooks import Hooks
    from trainhooks.adapters.lightning import LightningAdapter

    LightningAdapter(Hooks(["journal"])).attach(trainer)
trainer.fit(Module(), torch.utils.data.DataLoader(range({ITERATIONS})))
iteration = statistics.median(later - earlier for earlier, later in zip(times, times[1:]))
print(json.dumps([times[0] - left_out, iteration]), flush=True)
"""
CONTENDERS = {
    "The script alone": [sys.executable, "-c", SCRIPT],
    "With an explicit `attach`": [sys.executable, "-c", SCRIPT, "attach"],
    "`trainhooks run`": [*COMMAND, sys.executable, "-c", SCRIPT, "command"],
    "With `--checkpoints`": [*COMMAND, "--checkpoints=saved", sys.executable, "-c", SCRIPT, "command"],
}


def measure(command, iterations):
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    first_step, iteration = json.loads(done.stdout)
    iterations.append(iteration * 1e6)
    return first_step - began


def main(rounds=9):
    iterations = {name: [] for name in CONTENDERS}
    starts = interleave(
        {name: lambda name=name: measure(CONTENDERS[name], iterations[name]) for name in CONTENDERS}, rounds
    )
    rows = [(name, starts[name], min(iterations[name])) for name in CONTENDERS]
    table("A Lightning script with `journal`", ["", "To the first step, s", "An empty iteration, µs"], rows)
    alone, attached, *commands = rows
    target("seconds added to the start", max(row[1] for row in commands) - alone[1], at_most=0.3)
    target(
        "an iteration, over an explicit attach", max(row[2] for row in commands) / attached[2], at_most=1.05
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
