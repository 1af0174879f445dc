"""What is logged through `experiment` outside a run. The coming run's key is not known yet, so it waits."""

from __future__ import annotations

import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from typing import Any

from trainhooks import get_logger

from . import _sdk, _wire
from ._offline import archive_name, copy_files

log = get_logger("comet")

UPLOAD_SECONDS = 120
# How the names begin of what an offline archive cannot answer or do.
_NEEDS_SERVER = "get_", "url", "display", "log_artifact", "send_notification", "create_symlink"


class EarlyExperiment:
    """Stands for an offline archive until `_hand_over`, and then for the real experiment.

    `open_archive` starts an offline experiment in a folder. `at_exit` is called if no run comes, or at
    `end` or `flush`.
    """

    def __init__(
        self, real: Callable[[], Any], open_archive: Callable[[str], Any], at_exit: Callable[[], None]
    ) -> None:
        self._real = real
        self._open_archive = open_archive
        self._at_exit = at_exit
        self._archive: Any = None
        self._is_waiting = True

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_") and not name.startswith("__internal"):  # Python or a notebook asks
            raise AttributeError(name)
        if self._is_waiting and name in ("end", "flush"):
            self._at_exit()
        if not self._is_waiting or name.startswith(_NEEDS_SERVER):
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
        path = os.path.join(directory, archive_name(key, time.time(), "early"))
        with _sdk.undisturbed():
            self._archive.end()
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            (described,) = copy_files(self._scratch, archive, _wire.EXPERIMENT_FILE)
            archive.writestr(_wire.EXPERIMENT_FILE, json.dumps({**json.loads(described), "offline_id": key}))
        shutil.rmtree(self._scratch)
        if api_key and _upload(path, api_key):
            os.remove(path)
        elif api_key:
            log.warning(
                "what was logged before the run did not arrive: send it with `comet upload`", path=path
            )


def _upload(path: str, api_key: str) -> bool:
    """In a process of its own, since the SDK's thread pools refuse to work while Python exits."""
    command = [sys.executable, "-m", "comet_ml.scripts.comet", "upload", path]
    try:
        variables = {**os.environ, "COMET_API_KEY": api_key}
        subprocess.run(command, env=variables, capture_output=True, timeout=UPLOAD_SECONDS, check=True)
    except subprocess.SubprocessError:  # its output may quote the key, and the archive is kept
        return False
    return True
