"""`make lowest` skips a test that an older library fails by itself."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def is_before(package, first):
    return Version(version(package)) < Version(first)


def needs(package, first, reason):
    return pytest.mark.skipif(is_before(package, first), reason=f"{package} before {first}: {reason}")


steps_leftover_gradients = needs("transformers", "5.27", "data without a length may end in mid-update")
