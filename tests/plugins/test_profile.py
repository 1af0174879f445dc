import json
import signal
from pathlib import Path

import pytest
import torch

from tests.support.frameworks import DRIVERS, Job
from trainhooks import Hooks
from trainhooks.plugins.profile import Profile
from trainhooks.testing import Recorder, check_plugin


def test_the_contract():
    check_plugin(lambda: Profile(start=2, iterations=1))


def calls_in(path):
    table = json.loads(Path(path).read_text())
    assert table["columns"][:2] == ["operator", "calls"]
    return {row[0]: row[1] for row in table["data"]}


@pytest.mark.slow
@pytest.mark.parametrize("framework", DRIVERS)
def test_it_profiles_the_chosen_iterations_under_every_adapter(framework, tmp_path):
    recorder = Recorder()
    DRIVERS[framework](Hooks([Profile(start=3, iterations=2), recorder], strict=True), Job(tmp_path)).train()
    trace, table = [event for event in recorder.events if event.name == "artifact"]
    assert (trace.iteration, trace.details["kind"], table.details["kind"]) == (4, "file", "table")
    names = [event["name"] for event in json.loads(Path(trace.details["path"]).read_text())["traceEvents"]]
    assert names.count("Optimizer.step#SGD.step") == 2
    assert calls_in(table.details["path"])["Optimizer.step#SGD.step"] == 2


def profiled(plugin, count, signal_at=()):
    """The traces' names, and how often each table has seen the iterations' one operator."""
    with Hooks([plugin], strict=True).loop() as loop:
        for iteration in loop.iterations(range(1, count + 1)):
            torch.ones(1).exp()
            if iteration in signal_at:
                signal.raise_signal(signal.SIGUSR2)
    folder = Path(".trainhooks/artifacts")
    calls = [calls_in(path)["aten::exp"] for path in sorted(folder.glob("*/profile_operators.json"))]
    return sorted(path.name for path in folder.glob("*/trace*")), calls


def test_each_signal_has_the_next_iterations_profiled_and_no_tracker_is_needed():
    plugin = Profile(start=None, iterations=2, signals=["SIGUSR2"])
    assert profiled(plugin, 9, signal_at=(2, 6)) == (["trace-3-4.json", "trace-7-8.json"], [2, 2])


def test_a_run_that_ends_sooner_gives_what_it_has():
    assert profiled(Profile(start=1, iterations=5), 3) == (["trace-1-3.json"], [3])


def test_the_profiler_is_stopped_after_a_failure():
    with pytest.raises(KeyError), Hooks([Profile(start=1)]).loop() as loop:
        for _ in loop.iterations([1]):
            raise KeyError
    assert not torch.autograd.profiler._is_profiler_enabled
