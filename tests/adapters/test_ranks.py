"""Two processes, really started, under each launcher."""

import functools
import json
import os

import pytest

from tests.support.processes import free_port, run_forked, run_ranks

pytestmark = pytest.mark.slow

SCRIPT = os.path.join(os.path.dirname(__file__), "..", "support", "two_ranks.py")
# Epochs have 10 batches and ranks agree every 4, so what happens at iteration 5 takes effect at 8.
EXPECTED = {
    "completes": ("completed", 30, None),
    "stop on rank 0": ("stopped", 8, "asked in iteration_end"),
    "stop on rank 1": ("stopped", 8, "asked in iteration_end"),
    "stop at an epoch's end": ("stopped", 10, "asked in epoch_end"),
    "critical error": ("failed", 8, "LookupError: vital"),
    "cannot start": ("failed", 0, "OSError: no disk"),
    "early-stop": ("stopped", 20, "val accuracy did not improve"),
    "nan-guard": ("failed", 8, "train metric 'loss' is nan at iteration 5 on rank 1"),
    "time-limit": ("stopped", 8, "received SIGUSR1"),
}
OTHER_LAUNCHERS = {"ddp": "lightning", "ddp_spawn": "lightning", "ignite": "ignite", "ray": "loop"}
CASES = [
    *(
        ("torchrun", f, scenario)
        for f in ("loop", "ignite", "lightning", "transformers")
        for scenario in EXPECTED
    ),
    *(
        (launcher, f, s)
        for launcher, f in OTHER_LAUNCHERS.items()
        for s in ("stop on rank 1", "critical error")
    ),
]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @functools.cache
    def launch(launcher):
        folder = tmp_path_factory.mktemp(launcher)
        run = run_ranks if launcher == "torchrun" else run_forked
        run(SCRIPT, launcher, folder, env={**os.environ, "MASTER_PORT": free_port(), "OMP_NUM_THREADS": "1"})
        return folder

    return launch


@pytest.mark.parametrize(("launcher", "framework", "scenario"), CASES)
def test_both_ranks_end_together(launcher, framework, scenario, launch):
    folder = launch(launcher)

    def heard(plugin, rank):
        path = folder / f"{framework}-{scenario}-{plugin}-{rank}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    status, iteration, cause = EXPECTED[scenario]
    (first,), (second,) = heard("all", 0), heard("all", 1)
    for end in (first, second):
        assert (end["status"], end["iteration"], end["world_size"]) == (status, iteration, 2)
        assert cause in (end["error"] or end["reason"]) if cause else not end["reason"]
    assert first["id"] == second["id"]
    assert (heard("first", 0), heard("first", 1)) == ([first], [])


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_guard_on_one_rank_fails_the_run_before_the_next_checkpoint(framework, launch):
    folder = launch("torchrun")
    end = json.loads((folder / f"{framework}-nan before a checkpoint-all-0.jsonl").read_text())
    assert (end["status"], end["iteration"], end["error"].split(":")[0]) == ("failed", 6, "OtherRankError")
    assert not [path for path in folder.glob("checkpoints/**/*") if path.is_file()]
