"""What each rank has of its own in a checkpoint, and `torch.distributed.checkpoint`."""

import datetime
import logging
import random

import pytest

from tests.support.plugins import Counter
from tests.support.processes import call_on_ranks, run_ranks
from trainhooks import Hooks, hookimpl

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.utils.data import DataLoader, DistributedSampler  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Rows:
    """Its state has a key for each iteration, and so none before a run."""

    def __init__(self):
        self.ranks = {}

    @hookimpl
    def on_iteration_end(self, run, iteration):
        self.ranks[str(iteration)] = torch.tensor([run.rank])

    def state_dict(self):
        return self.ranks

    def load_state_dict(self, state):
        self.ranks = state


class OwnRows(Rows):
    per_rank = True


def train(load=None, save=None):
    rank = dist.get_rank() if dist.is_initialized() else 0
    random.seed(rank + 10 * bool(load))
    hooks = Hooks([Rows(), OwnRows(), Counter()])
    if load:
        load(hooks)
    sampler = DistributedSampler(range(24), 2 if dist.is_initialized() else 1, rank)
    seen = []
    with hooks.loop() as loop:
        for batch in loop.iterations(DataLoader(range(24), 2, sampler=sampler)):
            seen.append((batch.tolist(), random.random()))
            if save and len(seen) == 4:
                save(hooks, loop)
    ranks = [[value.item() for value in hooks.plugin(name).ranks.values()] for name in ("Rows", "OwnRows")]
    return seen, ranks, loop.run.job_id


@pytest.mark.parametrize("is_async", [False, True])
def test_a_distributed_checkpoint_keeps_every_ranks_part_and_opens_on_one(is_async, tmp_path):
    def save(hooks, loop):
        loop.should_stop(sync=True)
        if is_async:
            dcp.async_save({"hooks": hooks}, checkpoint_id=tmp_path).result()
        else:
            dcp.save({"hooks": hooks}, checkpoint_id=tmp_path)

    def load(hooks):
        dcp.load({"hooks": hooks}, checkpoint_id=tmp_path)

    outcomes = call_on_ranks(lambda: (train(save=save), train(load)))
    for rank, ((whole, _, job), (rest, ranks, resumed_job)) in enumerate(outcomes):
        assert (rest, ranks, resumed_job) == (whole[4:], [[] if rank else [0] * 6, [rank] * 6], job)
    left = {row for (whole, _, _), _ in outcomes for rows, _ in whole[4:] for row in rows}
    assert sorted(row for rows, _ in train(load)[0] for row in rows) == sorted(left)


def test_when_rank_0_saves_alone_the_rows_are_right_and_no_rank_gets_its_generators(tmp_path):
    def on_each_rank():
        said = []
        logging.getLogger("trainhooks").addFilter(lambda record: said.append(record.getMessage()))
        whole, _, _ = train(
            save=lambda hooks, _: dist.get_rank() or torch.save(hooks.state_dict(), tmp_path / "saved")
        )
        dist.barrier()
        rest, _, _ = train(
            lambda hooks: hooks.load_state_dict(torch.load(tmp_path / "saved", weights_only=True))
        )
        return whole[4:], rest, said

    (first, first_again, said), (second, second_again, _) = call_on_ranks(on_each_rank)
    assert (first_again, [rows for rows, _ in second_again]) == (first, [rows for rows, _ in second])
    assert not {draw for _, draw in second_again} & {draw for _, draw in first}
    assert ["rank 0 saved alone" in line for line in said] == [True]


def test_the_side_group_has_the_users_timeout_and_ranks_agree_on_a_fallback():
    assert [done.stdout for done in run_ranks(__file__)] == ["77.0 None\n"] * 2


if __name__ == "__main__":
    from trainhooks._runtime.ranks import _side_group

    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=77))
    timeout = _side_group(dist, dist.group.WORLD)._get_backend(torch.device("cpu")).options._timeout
    new_group = dist.new_group

    def fails_on_one(**options):
        group = new_group(**options)
        if dist.get_rank():
            raise RuntimeError("no route")
        return group

    dist.new_group = fails_on_one
    print(timeout.total_seconds(), _side_group(dist, dist.group.WORLD))
    dist.destroy_process_group()
