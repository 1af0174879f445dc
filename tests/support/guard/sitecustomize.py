"""Refuses, and records, any Python socket call that names another machine.

This folder is on PYTHONPATH during tests, so child processes load the guard too.
"""


def install():
    import os
    import sys

    local_names = {None, "", "localhost", "::1", "::", "0.0.0.0", os.uname().nodename}

    def guard(event, args):
        if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
            host = args[1][0] if isinstance(args[1], tuple) else None  # else a Unix socket
        elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
            host = args[0]
        else:
            return
        host = host.decode() if isinstance(host, bytes) else host
        if host in local_names or host.removeprefix("::ffff:").startswith("127."):
            return
        with open(os.environ["LOOPBACK_GUARD_LOG"], "a") as log:
            log.write(f"{event} {host}\n")
        raise PermissionError(f"tests may reach 127.0.0.1 only, not {host}")

    sys.addaudithook(guard)


if __name__ == "sitecustomize":
    install()
