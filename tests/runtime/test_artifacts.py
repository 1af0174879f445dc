import json
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.support.optional_torch import torch
from trainhooks import Hooks, hookimpl
from trainhooks._runtime import artifacts
from trainhooks.testing import Recorder

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def logged(kind, value, name="sample"):
    recorder = Recorder()
    with Hooks([recorder]).loop() as loop:
        getattr(loop, f"log_{kind}")(name, value)
    (event,) = [event for event in recorder.events if event.name == "artifact"]
    assert (event.details["name"], event.details["kind"]) == (name, kind)
    return Path(event.details["path"])


PIXELS = np.arange(30, dtype=np.uint8).reshape(2, 5, 3) * 8


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (PIXELS, PIXELS),
        (PIXELS.astype(np.int64), PIXELS),
        *([(torch.tensor(PIXELS / 255, requires_grad=True).permute(2, 0, 1)[None], PIXELS)] if torch else []),
        (Image.fromarray(PIXELS), PIXELS),
        *([(torch.tensor([[[0, 1]]], dtype=torch.bfloat16), [[0, 255]])] if torch else []),
        (np.array([[-1, 0.5, 1, np.nan]]), [[0, 191, 255, 0]]),
        (np.array([[True, False]]), [[255, 0]]),
    ],
)
def test_an_image_keeps_its_pixels(image, expected):
    assert np.asarray(Image.open(logged("image", image))).tolist() == np.asarray(expected).tolist()


@pytest.mark.slow
def test_a_figure_and_an_image_file():
    from matplotlib.figure import Figure

    assert Image.open(logged("image", Figure(figsize=(2, 1), dpi=50))).size == (100, 50)
    Image.fromarray(PIXELS).save("photo.jpg")
    assert logged("image", "photo.jpg").read_bytes() == Path("photo.jpg").read_bytes()


COLUMNS = {"text": ["=1+1", "007"], "score": [0.5, float("inf")], "label": [1, 2]}


@pytest.mark.parametrize(
    "table",
    [
        COLUMNS,
        {**COLUMNS, "label": torch.tensor([1, 2]) if torch else np.array([1, 2])},
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).to_dict("records"),
    ],
)
def test_a_table_keeps_its_cells(table):
    assert json.loads(logged("table", table).read_text()) == {
        "columns": list(COLUMNS),
        "data": [["=1+1", 0.5, 1], ["007", "Infinity", 2]],
    }


@pytest.mark.parametrize("name", ["../../up", "/etc/passwd", "..", "a\0b", "é" * 999])
def test_a_name_never_escapes_its_folder(name, tmp_path):
    path = logged("text", "café", name)
    assert (path.resolve().parents[1], path.read_text("utf-8")) == (
        tmp_path / ".trainhooks/artifacts",
        "café",
    )


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("image", (torch or np).zeros((8, 3, 5, 5)), "one by one"),
        ("image", [1], "an image is a tensor"),
        ("image", np.broadcast_to(0, (10**5, 10**5)), "over the limit"),
        ("table", {"a": [1], "b": [1, 2]}, "one length"),
        ("table", [1], "records like"),
        ("text", 3, "takes text"),
        ("file", "absent.bin", "absent.bin"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(kind, value, words, tmp_path):
    with pytest.raises((TypeError, ValueError, OSError), match=words):
        logged(kind, value)
    assert list(tmp_path.glob(".trainhooks/artifacts/*")) == []


def test_nothing_is_encoded_when_nobody_listens(tmp_path):
    with Hooks(["log"]).loop() as loop:
        loop.log_image("sample", object())
    assert list(tmp_path.iterdir()) == []


def test_a_large_file_is_copied_on_another_thread_and_may_be_deleted_meanwhile(monkeypatch):
    deleted, copy, recorder = threading.Event(), artifacts._copy, Recorder()
    monkeypatch.setattr(artifacts, "INLINE_BYTES", 2)
    monkeypatch.setattr(artifacts, "_copy", lambda *arguments: deleted.wait(60) and copy(*arguments))
    Path("model.pt").write_bytes(b"weights")
    with Hooks([recorder]).loop() as loop:
        loop.log_file("model", "model.pt")
        Path("model.pt").unlink()
        deleted.set()
    path = Path(recorder.events[1].details["path"])
    assert (path.name, path.read_bytes()) == ("model.pt", b"weights")


def test_an_artifact_belongs_to_the_stage_in_progress():
    class Samples:
        @hookimpl
        def on_batch(self, run):
            run.log_text("sample", "text")

    recorder = Recorder()
    with Hooks([Samples(), recorder]).loop() as loop:
        for _ in loop.iterations([0]):
            with loop.evaluation("hard") as evaluation:
                list(evaluation.batches([0]))
    recorder.check()
    found = [(e.details["stage"], e.iteration) for e in recorder.events if e.name == "artifact"]
    assert found == [("train", 1), ("hard", 1)]
