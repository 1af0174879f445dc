import pytest


@pytest.fixture(autouse=True)
def _in_empty_folder(in_empty_folder):
    """These write journals where they run."""
