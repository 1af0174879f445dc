"""The command that finishes a delivery by hand."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

from .._loading.discovery import PYTHON
from .._values.params import flatten_params
from .._values.secrets import MASK


def secret_options(options: Mapping[str, Any]) -> list[str]:
    """The options that hold a credential anywhere inside."""
    return [name for name, value in options.items() if MASK in str(flatten_params({name: value}))]


def resume_command(journal: str, plugin: str, options: Mapping[str, Any]) -> str:
    words = [_program(), "replay", journal, "--resume", "--plugin", plugin]
    secrets = secret_options(options)
    for name, value in options.items():
        if name not in secrets:
            words += ["-o", f"{name}={_spell(value)}"]
    return subprocess.list2cmdline(words) if os.name == "nt" else " ".join(map(_quote, words))


def _program() -> str:
    """The command's name, or its path if this environment is not the one on PATH."""
    own = shutil.which("trainhooks", path=os.path.dirname(PYTHON))
    return own if own and own != shutil.which("trainhooks") else "trainhooks"


def _spell(value: object) -> str:
    """The command reads a value as JSON if it can, so text that looks like JSON needs its quotes."""
    if isinstance(value, str) and value.isprintable():
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            return value
    return json.dumps(value)


def _quote(word: str) -> str:
    """A control character in a path must not reach the terminal, so the shell gets it as an escape."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
