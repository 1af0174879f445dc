"""Small runs, and ways to look at what they left behind."""

import json
import shlex
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil

from trainhooks import replay
from trainhooks.testing import Recorder

VERSION_1 = Path(__file__).parents[1] / "journal" / "version-1.jsonl"
API_KEY = "NotARealKey0123456789abcd"


def train(hooks, *, epochs=2, batches=3, each=lambda iteration: None):
    """Logs `loss` = 1 / iteration for each batch, and `loss` = -epoch at stage `val`."""
    with hooks.loop() as loop:
        for epoch in loop.epochs(epochs):
            for _ in loop.iterations(range(batches)):
                iteration = loop.run.iteration + 1
                loop.log_metrics({"loss": 1 / iteration})
                each(iteration)
            loop.log_metrics({"loss": -epoch}, stage="val")


def run_test(hooks):
    with hooks.loop("test") as loop:
        loop.log_metrics({"loss": 0.25}, stage="test")


def losses(count):
    return [(iteration, 1 / iteration) for iteration in range(1, count + 1)]


def recorded(path):
    recorder = Recorder()
    replay(path, [recorder])
    return recorder


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def helpers_of(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        try:
            if "trainhooks._relay.worker" in child.cmdline():
                found.append(child)
        except psutil.Error:
            continue
    return found


def delivery_of(journal):
    return json.loads(Path(f"{journal}.delivery").read_text())


def printed_command(caplog):
    (message,) = [message for message in caplog.messages if "this command finishes the job" in message]
    return message.rpartition("\n")[2]


def run_command(command, status=0, **options):
    program, *arguments = shlex.split(command)
    assert Path(program).name == "trainhooks"
    done = subprocess.run(
        [sys.executable, "-m", "trainhooks.cli", *arguments], capture_output=True, text=True, **options
    )
    assert done.returncode == status, done.stderr
    return done


def archived(*archives):
    """The payloads of Comet's offline archives, by message type, and their `experiment.json` files."""
    found = {"experiment": []}
    for archive in archives:
        with zipfile.ZipFile(archive) as files:
            found["experiment"].append(json.loads(files.read("experiment.json")))
            for message in map(json.loads, files.read("messages.json").splitlines()):
                found.setdefault(message["type"], []).append(message["payload"])
    return found
