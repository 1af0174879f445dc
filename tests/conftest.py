import pytest
from hypothesis import settings

from tests.support import loopback

REFUSED = loopback.confine()

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def refused_addresses():
    """Fails a test that tried another machine, even if a library swallowed the refusal."""
    yield REFUSED
    attempts = REFUSED.read_text()
    REFUSED.write_text("")
    assert not attempts, f"this test tried to leave 127.0.0.1:\n{attempts}"
