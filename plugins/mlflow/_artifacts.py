"""Artifacts in the form that MLflow shows: images by step, tables that `load_table` finds, and files."""

from __future__ import annotations

import contextlib
import json
import os
import re
from typing import Any

from trainhooks import Charts

_TABLES_TAG = "mlflow.loggedArtifacts"
_MAX_TAG_CHARS = 8_000
# MLflow puts an image's key in a file name, beside 90 characters of its own.
_IMAGE_KEY = r"[A-Za-z0-9_\-./ ]{1,150}"


def log_artifact(client: Any, run_id: str, name: str, kind: str, path: str, at: Charts.Moment) -> None:
    if kind == "image" and re.fullmatch(_IMAGE_KEY, name) and (image := _open_image(path)):
        client.log_image(
            run_id, image, key=name, step=at.step, timestamp=int(at.time * 1000), synchronous=True
        )
        return
    folder = f"{name.encode()[:250].decode(errors='ignore')}/{at.label}"
    client.log_artifact(run_id, path, folder)
    if kind == "table":
        # The file has the form that `log_table` writes. That needs pandas, and would append to an old one.
        _list_table(client, run_id, {"path": f"{folder}/{os.path.basename(path)}", "type": "table"})


def _open_image(path: str) -> Any:
    """`None` for what Pillow cannot read, such as SVG."""
    with contextlib.suppress(ImportError):
        from PIL import Image

        with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(path) as image:
            return image.convert("RGBA" if image.has_transparency_data else "RGB")
    return None


def _list_table(client: Any, run_id: str, table: dict[str, str]) -> None:
    listed = json.loads(client.get_run(run_id).data.tags.get(_TABLES_TAG, "[]"))
    if table not in listed:
        listed.append(table)
        while len(text := json.dumps(listed)) > _MAX_TAG_CHARS:
            del listed[0]
        client.set_tag(run_id, _TABLES_TAG, text, synchronous=True)
