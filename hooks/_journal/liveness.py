"""Tells whether the process that writes a journal is still there."""

from __future__ import annotations

import contextlib
import os
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Of a process that cannot be asked, an event as fresh as this is the sign of life.
FRESH_SECONDS = 300


def this_process() -> dict[str, Any]:
    return {
        "host": platform.node(),
        "namespace": _namespace(),
        "pid": os.getpid(),
        "born": _born(os.getpid()),
    }


def is_alive(process: Mapping[str, Any] | None) -> bool | None:
    """`None` if that cannot be known here: on another machine, in another container, or on Windows."""
    if not process or os.name != "posix":  # on Windows, signal 0 is Ctrl-C
        return None
    if (process["host"], process["namespace"]) != (platform.node(), _namespace()):
        return None
    try:
        os.kill(process["pid"], 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:  # another user's
        pass
    return process["born"] is None or _born(process["pid"]) in (process["born"], None)


def _namespace() -> str | None:
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return None


def _born(pid: int) -> str | None:
    """On Linux, what tells a process from its own corpse, and from a later one with its number."""
    with contextlib.suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return "dead" if state == "Z" else fields[18]
    return None
