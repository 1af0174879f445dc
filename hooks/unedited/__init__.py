"""How an adapter takes part in `trainhooks run`, which gives plugins to a script that nobody edits."""

from ._checkpoints import Fit
from ._framework import Framework

__all__ = ["Fit", "Framework"]
