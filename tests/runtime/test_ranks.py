import pytest

from tests.support.optional_torch import needs_torch
from tests.support.processes import run_ranks
from trainhooks import Hooks, find_place
from trainhooks.testing import Recorder


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, (0, 1, False, True)),
        ({"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}, (2, 4, False, False)),
        ({"LOCAL_RANK": "1"}, (0, 1, False, False)),
    ],
)
def test_the_place_comes_from_the_launcher(variables, place, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_place() == place


def test_slurm_tasks_without_a_group_are_warned_of_unless_the_loop_says_that_it_is_alone(monkeypatch, caplog):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    Hooks().loop(rank=0, world_size=1)
    assert caplog.text == ""
    Hooks().loop()
    assert "each is taken for rank 0" in caplog.text


def test_a_stop_that_cannot_reach_the_other_ranks_is_warned_of_once(caplog):
    with Hooks().loop(rank=0, world_size=2) as loop:
        for _ in loop.iterations("abc"):
            loop.run.stop()
    assert caplog.text.count("stops alone") == 1


@pytest.mark.slow
@needs_torch
def test_two_ranks_average_their_metrics_through_a_gloo_group_of_their_own(tmp_path):
    first, second = run_ranks(__file__)
    assert first.stdout == "[(2, 2.5), (4, 4.0)] [(2, 1.0)] stopped\n"
    assert (first.stderr + second.stderr).count("not averaged") == 2


if __name__ == "__main__":
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, all_reduce, groups, recorder = dist.get_rank(), dist.all_reduce, [], Recorder()
    dist.get_backend = lambda: "nccl"
    dist.all_reduce = lambda tensor, group: groups.append(group) or all_reduce(tensor, group=group)
    with Hooks([recorder], log_every=2, average_metrics=True).loop() as loop:
        for batch in loop.iterations([1, 2, 3, 4]):
            before = len(groups)
            extra = {"other": 2 * rank} if batch == 2 else {f"only {rank}": 1}
            loop.log_metrics({"loss": batch + rank, **extra} if rank else {**extra, "loss": batch})
            assert len(groups) - before == (batch % 2 == 0)
        if rank:
            loop.run.stop()
    assert len(set(groups)) == 1 and groups[0] not in (None, dist.group.WORLD)
    if not rank:
        print(recorder.series("loss"), recorder.series("other"), recorder.events[-1].details["status"])
    dist.destroy_process_group()
