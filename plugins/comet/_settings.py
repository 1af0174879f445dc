"""Reads Comet's own settings from where its SDK looks, without importing the SDK."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

_VARIABLES = {
    "api_key": "COMET_API_KEY",
    "save_dir": "COMET_OFFLINE_DIRECTORY",
    "workspace": "COMET_WORKSPACE",
    "project_name": "COMET_PROJECT_NAME",
    "experiment_name": "COMET_START_EXPERIMENT_NAME",
    "experiment_key": "COMET_EXPERIMENT_KEY",
}
_FILE = ".comet.config"
_MAX_BYTES = 1 << 20
_SECTION = re.compile(r"\s*\[\s*(\w+)\s*\]")
_ENTRY = re.compile(r"""\s*(?:export\s+)?(\w+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^#]*))""")


def read_settings() -> dict[str, str]:
    """Values by the name of their environment variable, such as `COMET_API_KEY`."""
    chosen = os.path.expanduser(os.environ.get("COMET_CONFIG", ""))
    if os.path.isdir(chosen):
        chosen = os.path.join(chosen, _FILE)
    settings: dict[str, str] = {}
    # Each place overrides those before it.
    for path in (f"~/{_FILE}", f"/content/drive/MyDrive/{_FILE}", _FILE, chosen, ".env"):
        settings |= _read(os.path.expanduser(path))
    settings |= os.environ
    return {name: value.strip() for name, value in settings.items() if name.startswith("COMET_") and value}


def options_in(settings: dict[str, str]) -> dict[str, Any]:
    """What these settings say of the plugin's options."""
    tags = settings.get("COMET_START_EXPERIMENT_TAGS", "").split(",")
    return {
        **{option: settings.get(variable) for option, variable in _VARIABLES.items()},
        "online": as_bool(settings.get("COMET_START_ONLINE")),
        "tags": [tag.strip() for tag in tags if tag.strip()],
    }


def as_bool(value: str | None) -> bool | None:
    return None if value is None else value.lower() in ("1", "t", "true", "y", "yes", "on")


def _read(path: str) -> dict[str, str]:
    """An INI or `.env` file. A parser from the standard library would quote a bad line, key and all."""
    try:
        with Path(path).open("rb") as file:
            raw = file.read(_MAX_BYTES)
    except OSError:
        return {}
    settings, prefix = {}, ""
    for line in raw.decode(json.detect_encoding(raw), "replace").splitlines():
        if section := _SECTION.match(line):
            prefix = f"{section[1]}_"
        elif entry := _ENTRY.match(line):
            settings[f"{prefix}{entry[1]}".upper()] = (entry[2] or entry[3] or entry[4] or "").strip()
    return settings
