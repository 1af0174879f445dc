"""Artifacts in the form that Comet shows: images, text samples, CSV tables and plain assets."""

from __future__ import annotations

import contextlib
import csv
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from trainhooks import Charts

from ._wire import Asset


@contextlib.contextmanager
def as_asset(name: str, kind: str, path: str, at: Charts.Moment) -> Iterator[Asset]:
    name = name.encode(errors="backslashreplace").decode()
    file_name = os.path.basename(path)
    identity = hashlib.sha256(repr((name, kind, file_name, at)).encode()).hexdigest()[:32]
    extension = os.path.splitext(path)[1].removeprefix(".")

    def asset(path: str, upload_type: str, **query: Any) -> Asset:
        query |= {"step": at.step, "epoch": at.epoch, "overwrite": False}
        return Asset(identity, path, upload_type, query, {"name": name}, int(at.time * 1000))

    if kind == "image":
        yield asset(path, "visualization", imageId=identity, figName=name, figCounter=0, extension=extension)
    elif kind == "text":
        yield asset(path, "text-sample", assetId=identity, fileName=name, type="text-sample")
    elif kind == "table":
        with tempfile.TemporaryDirectory() as scratch:
            _write_csv(path, table := os.path.join(scratch, "table.csv"))
            yield asset(table, "asset", assetId=identity, fileName=f"{name}.csv", extension="csv")
    else:
        yield asset(path, "asset", assetId=identity, fileName=f"{name}/{file_name}", extension=extension)


def _write_csv(source: str, target: str) -> None:
    with open(source, encoding="utf-8") as file:
        table = json.load(file)
    with open(target, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(_cell, row) for row in [table["columns"], *table["data"]])


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run such text as a formula.
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value
