"""A small model, for checking plugins that act on training. Only those need torch."""

from __future__ import annotations

from typing import Any

from trainhooks import Loop


def give_model(loop: Loop, weights: Any = None) -> None:
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    if weights:
        model.load_state_dict(weights)
    loop.name_parts(model, [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)])


def make_batch(loop: Loop, number: int) -> Any:
    if loop.run.model is None:
        return number
    import torch

    return torch.arange(6.0).reshape(3, 2) + number


def step(loop: Loop, batch: Any, factor: float) -> None:
    for optimizer in loop.run.optimizers:
        optimizer.zero_grad()
        (loop.run.model(batch)[0].sum() * factor).backward()
        optimizer.step()
