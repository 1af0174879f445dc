"""The core's tests also run on newer Pythons, where torch would be a download of several GB."""

from importlib.util import find_spec

import pytest

if find_spec("torch"):
    import torch
else:
    torch = None

needs_torch = pytest.mark.skipif(torch is None, reason="needs torch")
