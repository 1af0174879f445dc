import os
import signal

import pytest

from tests.support.optional_torch import needs_torch
from tests.support.processes import call_forked
from trainhooks import Hooks, heard_signals, hookimpl
from trainhooks.plugins.time_limit import TimeLimit


def train(hooks, signal_at=None):
    with hooks.loop() as loop:
        for _ in loop.iterations(range(5)):
            if loop.run.iteration + 1 == signal_at:
                signal.raise_signal(signal.SIGTERM)
    return loop.run


def test_a_signal_to_stop_holds_until_its_job_is_resumed():
    hooks = Hooks(["time-limit"])
    stopped = train(hooks, signal_at=2)
    state = hooks.state_dict()
    later = [train(hooks), train(Hooks())]
    resuming = Hooks()
    resuming.load_state_dict(state)
    runs = [stopped, *later, train(resuming), train(Hooks())]
    assert [(run.iteration, run.requeue) for run in runs] == [
        (2, True),
        (0, True),
        (0, True),
        (5, False),
        (5, False),
    ]
    assert later[1].stop_reason == "received SIGTERM"


def test_a_budget_asks_for_a_requeue_and_an_early_stop_does_not():
    with Hooks().loop() as loop:
        loop.run.stop("good enough")
    assert (train(Hooks([TimeLimit(1e-9)])).requeue, loop.run.requeue, train(Hooks()).iteration) == (
        True,
        False,
        5,
    )


def test_a_second_signal_does_not_kill_a_run_that_is_ending():
    class SlowEnd:
        @hookimpl
        def on_run_end(self):
            signal.raise_signal(signal.SIGTERM)

    before = signal.getsignal(signal.SIGTERM)
    assert train(Hooks(["time-limit", SlowEnd()]), signal_at=1).iteration == 1
    assert signal.getsignal(signal.SIGTERM) is before


def test_by_name_alone_they_hear_a_clusters_signals():
    hooks = Hooks(["time-limit", "autosave"])
    assert {signal.SIGTERM, signal.SIGUSR1} <= heard_signals()
    with hooks.loop() as loop:
        saves = [signal.raise_signal(signal.SIGUSR1) or loop.should_save() for _ in loop.iterations(range(5))]
    assert (saves, loop.run.stop_reason) == ([True], "received SIGUSR1")


@pytest.mark.slow
@needs_torch
@pytest.mark.skipif(not hasattr(signal, "sigwaitinfo"), reason="it cannot tell who sent a signal")
def test_a_loaders_workers_outlive_a_signal_to_the_whole_job():
    def job():
        import multiprocessing
        import subprocess

        from torch.utils.data import DataLoader

        seen = []
        with Hooks(["time-limit"]).loop() as loop:
            for batch in loop.iterations(DataLoader(range(20), num_workers=2)):
                seen.append(batch.item())
                if len(seen) == 4:
                    workers = [str(worker.pid) for worker in multiprocessing.active_children()]
                    subprocess.run(
                        ["sh", "-c", f"kill -TERM {' '.join(workers)}; kill -USR1 {' '.join(workers)}"],
                        check=True,
                    )
                if len(seen) == 15:
                    os.kill(os.getpid(), signal.SIGTERM)
        return seen

    assert call_forked(job) == list(range(15))
