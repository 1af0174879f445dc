"""What `trainhooks run` was asked for, as its command's processes inherit it."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from .._values.errors import ConfigError
from .config import read_settings

# It holds plugins' options. Trackers that log the environment leave out a variable with such a name.
VARIABLE = "TRAINHOOKS_RUN_SECRET"


class Command(NamedTuple):
    plugins: list[str]
    options: dict[str, dict[str, Any]]
    config: str | None
    checkpoints: str | None = None
    notes: str = ""  # the folder through which the processes on one machine hear of each other
    trainers: dict[str, list[str]] = {}  # noqa: RUF012 - by module: its class, and that one's `Framework`

    def settings(self) -> dict[str, Any]:
        """The config file's settings, with those of the command line on top."""
        try:
            settings = (
                read_settings(self.config) if self.config else {"plugins": [], "options": {}, "attach": {}}
            )
        except ConfigError as error:
            raise ConfigError(f"{self.config}: {error}") from error.__cause__
        settings["plugins"] = list(dict.fromkeys([*settings["plugins"], *self.plugins]))
        settings["options"] = merge_options(settings["options"], self.options)
        return settings


def find_command() -> Command | None:
    if VARIABLE not in os.environ:
        return None
    import json

    return Command(**json.loads(os.environ[VARIABLE]))


def merge_options(options: Any, overrides: Any) -> dict[str, dict[str, Any]]:
    return {name: {**options.get(name, {}), **overrides.get(name, {})} for name in {**options, **overrides}}
