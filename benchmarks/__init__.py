"""Benchmarks of trainhooks beside its peers. `python -m benchmarks [NAME...]` runs them."""

from tests.support import loopback

loopback.confine()
