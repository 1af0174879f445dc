"""Plugins for a relay's helper to import."""

import json
import os
import time
from pathlib import Path

from trainhooks import Charts, ConfigError, get_logger, hookimpl
from trainhooks.testing import Recorder


class Sink(Recorder):
    """Appends its events to `path` on each flush. While a file `path.FAULT` exists, it has that fault."""

    def __init__(self, *, path: str, label: str = "", api_key: str = "") -> None:
        super().__init__()
        self.path, self.api_key = path, api_key
        Path(f"{path}.built").write_text(json.dumps({"pid": os.getpid(), "label": label}))

    def has(self, fault):
        return os.path.exists(f"{self.path}.{fault}")

    @hookimpl
    def on_run_start(self, run):
        if self.has("refuse"):
            raise ConfigError(f"the key {self.api_key} is wrong")
        if self.has("chatter"):
            print('["delivered", "printed, not reported"]')
            get_logger("sink").warning("a word from the helper")
        super().on_run_start(run)

    @hookimpl
    def on_iteration_end(self, run, iteration, epoch):
        if self.has("raise"):
            raise LookupError("no such table")
        run.stop("a relayed plugin only observes")
        super().on_iteration_end(iteration, epoch)

    def flush(self):
        while self.has("hang"):
            time.sleep(0.05)
        if self.has("fail"):
            raise ConnectionError(f"no answer for {self.api_key}")
        with open(self.path, "a") as file:
            file.writelines(f"{event}\n" for event in self.events)
        self.events.clear()

    @hookimpl
    def on_run_end(self, run, status, error):
        super().on_run_end(run, status, error)
        self.flush()


class Twin(Sink):
    """A second plugin for one run."""


class Historian(Charts):
    """Appends to `path` where each run belongs, and the points that it hears."""

    def __init__(self, *, path: str, job: str = "job", rewind: str = "fork", **charts) -> None:
        super().__init__(rewind=rewind, **charts)
        self.path, self.job, self.points = path, job, []

    @hookimpl
    def on_run_start(self):
        self.line(self.job)

    def add_artifact(self, name, kind, path, at):
        self.points.append([at.step, Path(path).read_text()])

    def add_metrics(self, metrics, at, scope):
        self.points.append([at.step, *metrics.values()])

    @hookimpl
    def on_run_end(self):
        line = self.line(self.job)
        with open(self.path, "a") as file:
            print(json.dumps([line.key, line.supersedes, self.points]), file=file)


class Namer(Charts):
    """Appends each point's name and value to the file `names`."""

    def add_metrics(self, metrics, at, scope):
        with open("names", "a") as file:
            file.writelines(f"{name}={value:g}\n" for name, value in metrics.items())
