"""Artifacts in the form that W&B shows: images, tables, text as HTML, and the run's files."""

from __future__ import annotations

import contextlib
import html
import json
import re
import shutil
from pathlib import Path
from typing import Any

from trainhooks import Charts


def media_of(kind: str, path: Path) -> Any:
    """`None` for what W&B has no panel for."""
    import wandb

    if kind == "image":
        with contextlib.suppress(OSError, ValueError):  # such as SVG
            return wandb.Image(str(path))
    if kind == "text":
        page = f'<meta charset="utf-8"><pre>{html.escape(path.read_text("utf-8", "replace"))}</pre>'
        return wandb.Html(page, inject=False, data_is_not_path=True)
    if kind == "table":
        table = json.loads(path.read_bytes())
        if len(table["data"]) <= wandb.Table.MAX_ARTIFACT_ROWS:
            return wandb.Table(columns=table["columns"], data=table["data"], allow_mixed_types=True)
    return None


def save_file(run: Any, name: str, path: Path, at: Charts.Moment) -> str:
    """Returns the file's name in the run. It is a copy, since an offline run may be synced from elsewhere."""
    folders = [re.sub(r"[^\w\- ]", "_", part)[:60] or "_" for part in name.split("/")]
    inside = Path(*folders, at.label, path.name)
    copy = run.dir / inside
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, copy)
    run.save(copy, base_path=run.dir, policy="now", glob=False)
    return inside.as_posix()


def save_again(run: Any, folder: Path) -> None:
    """Upload the files of an earlier attempt. The server may have their rows, and yet lack them."""
    for path in folder.glob("*/**/*"):  # those at the top are the SDK's own
        if path.is_file():
            run.save(path, base_path=folder, policy="now", glob=False)
