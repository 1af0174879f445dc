"""Shares out the rest of an epoch anew, for another number of ranks or another batch size.

Ranks take their rows from one order, in turn. So the finished rows are the start of that order.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from typing import Any

Deal = dict[str, Any]


def deal_of(batch_sampler: Any) -> Deal | None:
    """How batches are made from one order of all rows, or `None` if this sampler does not tell."""
    data = sys.modules["torch"].utils.data
    takes_whole_batches = type(batch_sampler).__name__ == "BatchSamplerShard"
    inner = batch_sampler.batch_sampler if takes_whole_batches else batch_sampler
    if type(inner) is not data.BatchSampler:
        return None
    deal = {"ranks": 1, "rank": 0, "size": inner.batch_size, "drop_last": inner.drop_last, "order": None}
    if takes_whole_batches:
        ranks = batch_sampler.num_processes
        size = inner.batch_size // (ranks if batch_sampler.split_batches else 1)
        return {**deal, "ranks": ranks, "rank": batch_sampler.process_index, "size": size}
    sampler = inner.sampler
    if isinstance(sampler, data.DistributedSampler):
        order = {"shuffle": sampler.shuffle, "seed": sampler.seed, "epoch": sampler.epoch}
        return {**deal, "ranks": sampler.num_replicas, "rank": sampler.rank, "order": order}
    return deal


def rows_per_iteration(batch_sampler: Any) -> int:
    deal = deal_of(batch_sampler)
    return int(deal["ranks"] * deal["size"]) if deal else 0


def possible_orders(batch_sampler: Any, dataset: Any, saved: Deal) -> Iterator[Any]:
    """Samplers of all rows, one of which may have given the saved order. Frameworks swap them by ranks."""
    data = sys.modules["torch"].utils.data
    sampler = getattr(batch_sampler, "batch_sampler", batch_sampler).sampler
    if isinstance(sampler, data.DistributedSampler):
        sampler = copy.copy(sampler)
        rows = len(sampler.dataset)
        vars(sampler).update(saved["order"] or {}, num_replicas=1, rank=0, num_samples=rows, total_size=rows)
    yield sampler
    if saved["order"]:
        rebuilt = data.DistributedSampler(dataset, 1, 0)
        vars(rebuilt).update(saved["order"])
        yield rebuilt
    else:
        yield from (data.RandomSampler(dataset), data.SequentialSampler(dataset))


def first_batch(order: list[Any], deal: Deal) -> list[Any]:
    return _share(order[: deal["ranks"] * deal["size"]], deal)


def deal_out(order: list[Any], finished_rows: int, batch_sampler: Any) -> list[list[Any]]:
    """This rank's batches of the rows that are left. As samplers do, it evens out ranks from the start."""
    deal: Any = deal_of(batch_sampler)
    rows = order[finished_rows:]
    step = rows_per_iteration(batch_sampler)
    if deal["drop_last"]:
        rows = rows[: len(rows) - len(rows) % step]
    rows += order[: -len(rows) % deal["ranks"]]
    return [_share(rows[start : start + step], deal) for start in range(0, len(rows), step)]


def _share(rows: list[Any], deal: Deal) -> list[Any]:
    """One rank's rows of one iteration's."""
    if deal["order"]:
        return rows[deal["rank"] :: deal["ranks"]]
    size = -(-len(rows) // deal["ranks"])
    return rows[deal["rank"] * size :][:size]
