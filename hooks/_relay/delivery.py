"""The delivery file: how far a relay has come with a journal, and the command that goes on from there."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

from .._loading.discovery import PYTHON
from .._values.errors import JournalError
from .._values.params import flatten_params
from .._values.secrets import MASK

FORMAT_VERSION = 1
_MAX_BYTES = 1 << 20


@dataclasses.dataclass
class Delivery:
    plugin: str
    command: str
    lines: int = 0
    open_epoch: int = 0
    done: bool = False

    @staticmethod
    def path_for(journal: str) -> str:
        return f"{journal}.delivery"

    @classmethod
    def load(cls, journal: str) -> Delivery:
        path = cls.path_for(journal)
        fix = "Replay the whole journal instead, without --resume."
        try:
            with open(path, "rb") as file:
                saved = json.loads(file.read(_MAX_BYTES))
            if (version := saved["version"]) != FORMAT_VERSION:
                raise JournalError(f"{path} has format version {version!r}: upgrade trainhooks")
            kinds = {name: type(value) for name, value in dataclasses.asdict(cls("", "")).items()}
            if any(type(saved[name]) is not kind for name, kind in kinds.items()):
                raise TypeError
            return cls(**{name: saved[name] for name in kinds})
        except OSError as error:
            raise JournalError(f"{path} cannot be read ({error.strerror}). {fix}") from None
        except JournalError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError):
            raise JournalError(f"{path} is damaged. {fix}") from None

    def save(self, journal: str) -> None:
        path = self.path_for(journal)
        with open(f"{path}.new", "w", encoding="utf-8") as file:
            json.dump({"version": FORMAT_VERSION, **vars(self)}, file)
        os.replace(f"{path}.new", path)


def secret_options(options: Mapping[str, Any]) -> list[str]:
    """The options that hold a credential anywhere inside."""
    return [name for name, value in options.items() if MASK in str(flatten_params({name: value}))]


def resume_command(journal: str, plugin: str, options: Mapping[str, Any]) -> str:
    words = [_program(), "replay", journal, "--resume", "--plugin", plugin]
    secrets = secret_options(options)
    for name, value in options.items():
        if name not in secrets:
            words += ["-o", f"{name}={_spell(value)}"]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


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
