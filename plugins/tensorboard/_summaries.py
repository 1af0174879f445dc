"""Artifacts as TensorBoard's summaries. Its text dashboard renders Markdown, which users' text is not."""

from __future__ import annotations

import html
import json
import re
from pathlib import Path
from typing import Any

MAX_ROWS = 1_000
# An event is read whole, by the dashboard too.
MAX_BYTES = 32 << 20
_IMAGE_TYPES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".svg")
_MARKUP = re.compile(r"[\\`*_\[\]#|]|^[-+](?![\d.])|(?<=\d)\.(?=\s)")


def summary_of(name: str, kind: str, path: Path) -> Any:
    """`None` for what TensorBoard cannot show."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    if path.stat().st_size > MAX_BYTES:
        return None
    if kind == "image" and path.suffix.lower() in _IMAGE_TYPES:
        image = Summary.Image(encoded_image_string=path.read_bytes())
        return Summary(value=[Summary.Value(tag=name, image=image)])
    if kind == "text":
        return text_summary(name, path.read_text("utf-8", "replace"))
    if kind == "table":
        table = json.loads(path.read_bytes())
        if len(table["data"]) <= MAX_ROWS:
            return _strings(
                name, [[_cell(value) for value in row] for row in [table["columns"], *table["data"]]]
            )
    return None


def text_summary(name: str, text: str) -> Any:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return _strings(name, utf8(f"{fence}\n{text}\n{fence}"))


def utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    lines = (
        _MARKUP.sub(r"\\\g<0>", html.escape(line.strip(), quote=False)) for line in utf8(text).splitlines()
    )
    return "<br>".join(lines)


def _strings(name: str, strings: Any) -> Any:
    from tensorboard.plugins.text.summary_v2 import text_pb

    return text_pb(name, strings)
