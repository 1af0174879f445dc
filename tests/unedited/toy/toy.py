"""A third party's framework, so small that a new Python has it loaded at once."""

import os

__version__ = os.environ.get("TOY_VERSION", "1.0")


class Trainer:
    """It counts to `steps`, and calls `each` with every number."""

    def __init__(self, steps=3, each=None):
        self.steps = steps
        self.each = each or (lambda number: None)
        self.done = 0

    def fit(self, batches=None):
        for number in batches or self.remaining():
            self.each(number)
            self.done = number

    def remaining(self):
        return iter(range(self.done + 1, self.steps + 1))
