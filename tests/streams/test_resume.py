"""A run that is stopped and resumed sees the batches, and ends with the weights, of an unbroken one."""

import os
from dataclasses import replace
from itertools import islice

import pytest
import torch

from tests.streams.data import streamed, write_shards
from tests.streams.jobs import Job, Model, run_lightning
from tests.support.plugins import Act
from tests.support.processes import call_forked, call_on_ranks
from tests.support.versions import steps_leftover_gradients
from trainhooks import Hooks, StateError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def job(tmp_path):
    data = write_shards(tmp_path / "data", [9, 3, 10], row_group_size=4)
    return lambda framework, **settings: Job(framework, data, str(tmp_path / framework), **settings)


def resumed(job, iteration, **changes):
    return replace(job, resume=job.checkpoint(iteration), folder=f"{job.folder}-{iteration}", **changes)


def assert_continues(whole, rest, done):
    assert rest["seen"] == whole["seen"][done:]
    assert rest["weights"] == whole["weights"]


def run_in_turn(jobs):
    results = []
    for job in jobs:
        results.append(job.run())
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # the next job may resume from this one's checkpoint
    return results


@pytest.mark.parametrize("filtered", [False, True], ids=["counted", "filtered"])
@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("loop", {}),
        ("ignite", {"epoch_length": 4}),
        ("ignite", {"epoch_length": 6}),
        ("lightning", {}),
        ("lightning", {"val_check_interval": 2}),
        ("lightning", {"save": "epoch"}),
        ("lightning", {"limit_train_batches": 3}),
        ("lightning", {"limit_train_batches": 3, "save": "epoch"}),
        ("transformers", {"max_steps": 8}),
    ],
    ids=str,
)
def test_a_resume_from_any_checkpoint(job, framework, options, filtered):
    unbroken = job(framework, epochs=2, filtered=filtered, validate=True, options=options)
    whole = unbroken.run()
    saved = [done for done in range(1, len(whole["seen"])) if os.path.exists(unbroken.checkpoint(done))]
    assert saved
    for done in saved:
        rest = resumed(unbroken, done).run()
        assert_continues(whole, rest, done)
        assert set(rest["validated"]) <= {22}


@pytest.mark.parametrize("filtered", [False, True], ids=["counted", "filtered"])
def test_lightning_stopped_within_an_epoch_goes_on_with_that_pass(job, filtered):
    unbroken = job("lightning", epochs=-1, stop_at=9, filtered=filtered, options={"save": "end"})
    whole = unbroken.run()
    for done in (2, 5, 6):
        replace(unbroken, stop_at=done).run()
        assert_continues(whole, resumed(unbroken, done).run(), done)


@pytest.mark.parametrize("filtered", [False, True], ids=["counted", "filtered"])
@pytest.mark.parametrize("done", [2, 6, 7])
def test_lightning_resumes_exactly_from_the_checkpoint_at_a_plugins_stop(tmp_path, done, filtered):
    files = write_shards(tmp_path / "data", [9, 3, 10])

    def train(*plugins, resume=None):
        torch.manual_seed(0)
        hooks, model = Hooks(["huggingface", *plugins]), Model()
        source = streamed(files).filter(bool) if filtered else files
        batches = hooks.read_dataset(source, batch_size=4, shuffle=True).to_torch()
        job = Job("lightning", "", str(tmp_path), epochs=2, resume=resume, options={"save": "stop"})
        run_lightning(job, hooks, model, batches, None)
        return model.seen, [weights.tolist() for weights in model.parameters()]

    seen, weights = train()
    train(Act("iteration_end", done))
    assert train(resume=str(tmp_path / "stop.ckpt")) == (seen[done:], weights)


@steps_leftover_gradients
def test_the_trainer_with_accumulation(job):
    unbroken = job("transformers", epochs=2, options={"gradient_accumulation_steps": 4})
    whole = unbroken.run()
    for step, done in [(1, 4), (2, 6), (3, 10)]:
        assert_continues(whole, resumed(unbroken, step).run(), done)


def test_every_framework_sees_the_same_batches(job):
    seen = [
        job(framework, epochs=2).run()["seen"]
        for framework in ("loop", "ignite", "lightning", "transformers")
    ]
    assert seen[1:] == seen[:-1]


def test_a_second_lightning_fit_starts_over(tmp_path):
    hooks, models = Hooks(["huggingface"]), [Model(), Model()]
    unsized = streamed(write_shards(tmp_path, [20])).filter(bool)
    batches = hooks.read_dataset(unsized, batch_size=4, shuffle=True).to_torch()
    for model in models:
        run_lightning(Job("lightning", "", str(tmp_path / "run"), stop_at=7), hooks, model, batches, None)
    assert models[0].seen == models[1].seen


def test_a_batch_that_was_read_too_early_from_another_place_is_refused(tmp_path):
    hooks = Hooks(["huggingface"])
    batches = hooks.read_dataset(write_shards(tmp_path, [20]), batch_size=4, shuffle=True).to_torch()
    with hooks.loop() as loop:
        for _ in loop.epochs(1):
            list(loop.iterations(islice(batches, 2)))
    hooks.load_state_dict(hooks.state_dict())
    next(early := iter(batches))  # goes on with the first pass, though that epoch is over
    with pytest.raises(StateError, match="before the epoch began"), hooks.loop() as loop:
        list(loop.iterations(early))


def legs(unbroken, stops):
    """The job, broken off at each stop and resumed from there."""
    chain = [replace(unbroken, folder=f"{unbroken.folder}-first", stop_at=stops[0])]
    for done, stop in zip(stops, [*stops[1:], None], strict=True):
        chain.append(resumed(chain[-1], done, stop_at=stop))
    return chain


def every_kind(job):
    return [
        job("loop", workers=1, filtered=True),
        job("ignite", workers=1),
        job("lightning", workers=1, filtered=True),
    ]


def test_several_resumes_across_processes(job):
    jobs = every_kind(job)
    chains = [legs(one, [2, 5, 11]) for one in jobs]
    results = []
    for leg, batch in enumerate(zip(*chains, strict=True)):
        results.append(call_forked(run_in_turn, batch) if leg == 1 else run_in_turn(batch))
    for unbroken, parts in zip(jobs, zip(*results, strict=True), strict=True):
        joined = {
            "seen": [batch for part in parts for batch in part["seen"]],
            "weights": parts[-1]["weights"],
        }
        assert_continues(unbroken.run(), joined, 0)


def test_two_ranks(job):
    jobs = every_kind(job)
    planned = [one for unbroken in jobs for one in (unbroken, resumed(unbroken, 2), resumed(unbroken, 3))]
    ranks = call_on_ranks(run_in_turn, planned)
    for at, unbroken in enumerate(jobs):
        for results in ranks:
            whole, *rests = results[3 * at : 3 * at + 3]
            for done, rest in zip((2, 3), rests, strict=True):
                assert_continues(whole, rest, done)
        seen = [results[3 * at]["seen"] for results in ranks]
        rows = [number for number in range(22) if number % 5 or not unbroken.filtered]
        assert len(seen[0]) == len(seen[1])
        # On one rank, the rest of the first pass is exactly what the two had not reached.
        alone = [number for batch in resumed(unbroken, 1, epochs=2).run()["seen"] for number in batch]
        assert sorted(seen[0][0] + seen[1][0] + alone[: len(rows) - 8]) == rows
