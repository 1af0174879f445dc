"""Runs that crash and resume."""

import contextlib

from trainhooks import Hooks


def fit(until, *, checkpoint=None, loss=float, crash=False, plugins=("journal",), **settings):
    """Trains up to iteration `until`. Returns the run, and the checkpoint of each iteration."""
    hooks, checkpoints = Hooks(plugins, **settings), {}
    if checkpoint:
        hooks.load_state_dict(checkpoint)
    with contextlib.suppress(MemoryError), hooks.loop() as loop:
        for iteration in loop.iterations(range(1, until + 1)):
            loop.log_metrics({"loss": loss(iteration)})
            checkpoints[iteration] = hooks.state_dict()
        if crash:
            raise MemoryError
    return loop.run, checkpoints


def evaluate(checkpoint, accuracy, plugins=("journal",), **settings):
    hooks = Hooks(plugins, **settings)
    hooks.load_state_dict(checkpoint)
    with hooks.loop("test") as loop:
        loop.log_metrics({"accuracy": accuracy}, stage="test")
