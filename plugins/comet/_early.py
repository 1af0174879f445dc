"""What a module's `setup` logs through `experiment`. The coming run's key is not known yet, so it waits."""

from __future__ import annotations

import atexit
import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainhooks import get_logger

from . import _sdk, _wire
from ._offline import archive_name

log = get_logger("comet")

UPLOAD_SECONDS = 120


def is_in_setup() -> bool:
    """Whether a `setup` method is calling. It comes before a checkpoint is read, and no event tells of it."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "setup" and frame.f_code.co_argcount):
        frame = frame.f_back
    return frame is not None


class EarlyExperiment:
    """Logs into an offline archive until `_hand_over`. All else, and all after, goes to the real experiment.

    `open_archive` starts an offline experiment in a folder. `at_exit` is called if no run comes.
    """

    def __init__(
        self, real: Callable[[], Any], open_archive: Callable[[str], Any], at_exit: Callable[[], None]
    ) -> None:
        self._real, self._open_archive, self._at_exit = real, open_archive, at_exit
        self._archive: Any = None
        self._is_waiting = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        # The SDK's versioned artifacts cannot be logged offline.
        if not self._is_waiting or not name.startswith(("log_", "add_", "set_")) or name == "log_artifact":
            return getattr(self._real(), name)
        if self._archive is None:
            self._scratch = tempfile.mkdtemp(prefix="trainhooks-comet-")
            self._archive = self._open_archive(self._scratch)
            atexit.register(self._at_exit)
        return getattr(self._archive, name)

    def _hand_over(self, key: str, directory: str, api_key: str | None) -> None:
        """Put the archive into `directory` under this key and, with an API key, upload it."""
        self._is_waiting = False
        if self._archive is None:
            return
        atexit.unregister(self._at_exit)
        os.makedirs(directory, exist_ok=True)
        path = os.path.join(directory, archive_name(key, time.time(), "setup"))
        with _sdk.undisturbed():
            self._archive.end()
            _copy_under_key(next(Path(self._scratch).glob("*.zip")), path, key)
            shutil.rmtree(self._scratch)
        if api_key and _upload(path, api_key):
            os.remove(path)
        elif api_key:
            log.warning("what `setup` logged did not arrive: send it with `comet upload`", path=path)


def _copy_under_key(source: Path, target: str, key: str) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in set(old.namelist()) - {_wire.EXPERIMENT_FILE}:
            with old.open(name) as original, new.open(name, "w", force_zip64=True) as copy:
                shutil.copyfileobj(original, copy)
        described = json.loads(old.read(_wire.EXPERIMENT_FILE))
        new.writestr(_wire.EXPERIMENT_FILE, json.dumps({**described, "offline_id": key}))


def _upload(path: str, api_key: str) -> bool:
    """In a process of its own, since the SDK's thread pools refuse to work while Python exits."""
    command = [sys.executable, "-m", "comet_ml.scripts.comet", "upload", path]
    try:
        variables = {**os.environ, "COMET_API_KEY": api_key}
        subprocess.run(command, env=variables, capture_output=True, timeout=UPLOAD_SECONDS, check=True)
    except subprocess.SubprocessError:  # its output may quote the key, and the archive is kept
        return False
    return True
