"""The guard is shown an audit event by hand, so these tests open no socket to anywhere else."""

import socket
import sys

import pytest

from tests.support.processes import run_python


def test_another_address_is_refused_and_recorded(refused_addresses):
    with pytest.raises(PermissionError):
        sys.audit("socket.connect", None, ("elsewhere.invalid", 80))
    run_python("-c", "import sys; sys.audit('socket.getaddrinfo', 'child.invalid', 80, 0, 0, 0)", status=1)
    assert (
        refused_addresses.read_text()
        == "socket.connect elsewhere.invalid\nsocket.getaddrinfo child.invalid\n"
    )
    refused_addresses.write_text("")


def test_loopback_is_open():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        assert client.getpeername() == server.getsockname()
