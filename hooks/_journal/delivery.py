"""The delivery file: which job a relay's journal belongs to, and how far its delivery has come."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any

from .._values.errors import JournalError
from ..support import replacing

FORMAT_VERSION = 2
_MAX_BYTES = 64 << 20
_SUFFIX = ".delivery"
# The options that shape a tracker's charts. Each run is delivered with its own.
CHART_OPTIONS = ("stage_prefix", "axis", "rewind")


@dataclasses.dataclass
class Delivery:
    """docs/formats.md describes the fields."""

    plugin: str
    command: str
    job: str = ""  # empty if a file of version 1 does not tell
    job_is_given: bool = False
    instance: str = "0.0"
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    old_names: bool = False
    begun: bool = False
    lines: int = 0
    open_epoch: int = 0
    diverged: bool = False
    done: bool = False
    charts: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    uploads: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, journal: str) -> Delivery:
        path = journal + _SUFFIX
        fix = "Replay the whole journal instead, without --resume."
        try:
            with open(path, "rb") as file:
                saved = json.loads(file.read(_MAX_BYTES))
            version = saved.pop("version")
            if version in (1, FORMAT_VERSION):
                delivery = cls(**(_upgrade(saved) if version == 1 else saved))
                if list(map(type, vars(delivery).values())) != list(map(type, vars(cls("", "")).values())):
                    raise TypeError
                return delivery
        except OSError as error:
            raise JournalError(f"{path} cannot be read ({error.strerror}). {fix}") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise JournalError(f"{path} is damaged. {fix}") from None
        raise JournalError(f"{path} has format version {version!r}: upgrade trainhooks")

    @classmethod
    def find(cls, journal: str) -> Delivery | None:
        """`None` if the journal has no delivery file that can be read."""
        with contextlib.suppress(JournalError):
            return cls.load(journal)
        return None

    def save(self, journal: str) -> None:
        with replacing(journal + _SUFFIX) as draft:
            Path(draft).write_text(json.dumps({"version": FORMAT_VERSION, **vars(self)}), "ascii")


def _upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 1 names its job and its options only in its command."""
    typed = dict(word.partition("=")[::2] for word in shlex.split(saved["command"]))
    job = typed.get("job") or typed.get("experiment_key", "")
    options = {
        "stage_prefix": typed.get("stage_prefix") != "false",
        "axis": typed.get("axis", "iteration"),
        "rewind": typed.get("rewind", "keep"),
    }
    return {**saved, "job": job.strip('"'), "options": options, "old_names": True, "begun": True}
