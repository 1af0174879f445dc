import itertools
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.support.optional_torch import torch
from trainhooks import Hooks, hookimpl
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


def pixels_of(image):
    return np.asarray(Image.open(logged("image", image)))


BATCH = np.random.default_rng(0).integers(256, size=(5, 6, 7, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (BATCH, BATCH),
        (BATCH.transpose(0, 3, 1, 2) / 255, BATCH),
        ([Image.fromarray(image) for image in BATCH], BATCH),
        (BATCH[..., 0], BATCH[..., 0]),
        *([(torch.tensor(BATCH).permute(0, 3, 1, 2)[:, :1], BATCH[..., 0])] if torch else []),
    ],
)
def test_a_batch_becomes_a_grid(batch, expected):
    grid = pixels_of(batch)
    assert grid.shape[:2] == (6 + 2 + 6, 7 + 2 + 7 + 2 + 7)
    for index, image in enumerate(expected):
        assert (grid[index // 3 * 8 :, index % 3 * 9 :][:6, :7] == image).all()


@pytest.mark.parametrize("convert", [np.asarray, np.uint8, lambda mask: Image.fromarray(np.uint8(mask))])
def test_each_class_of_a_mask_has_a_colour_of_its_own_in_every_image(convert):
    (colours,) = pixels_of(convert([[0, 1, 2, 3, 4, 5, 255]])).astype(int)
    assert min(abs(one - other).max() for one, other in itertools.combinations(colours, 2)) > 60
    assert (pixels_of(convert([[3, 0]]))[0] == colours[[3, 0]]).all()


def test_three_masks_are_a_batch_and_a_mask_of_0_and_255_stays_as_it_is():
    assert pixels_of(np.ones((3, 5, 5), np.int64)).shape == (12, 12, 3)
    assert pixels_of(np.uint8([[0, 255]])).tolist() == [[0, 255]]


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
        ("image", (torch or np).zeros((8, 7, 5, 5)), "choose the channels"),
        ("image", [np.zeros((5, 5)), np.zeros((6, 6))], "one shape"),
        ("image", np.broadcast_to(np.uint8(0), (12_000, 12_000)), "over the limit"),
        ("image", np.broadcast_to(np.uint8(0), (200, 1, 1_000, 1_000)), "over the limit"),
        ("image", Image.new("1", (11_000, 10_000)), "over the limit"),
        ("table", dict.fromkeys("ab", np.broadcast_to(0.0, 10**10)), "1,000,000 cells"),
        ("table", [{"embedding": np.broadcast_to(0.0, 10**10)}], "1,000,000 cells"),
        ("table", itertools.repeat({"text": "x" * 10**6}), "1,000,000 cells"),
        ("table", [{number: 1} for number in range(1_001)], "1,000,000 cells"),
        ("file", ".", "a folder"),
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


def test_a_large_file_belongs_to_its_iteration_and_may_be_written_again_at_once():
    recorder = Recorder()
    Path("model.pt").write_bytes(b"1" * (8 << 20))
    with Hooks([recorder]).loop() as loop:
        for number in loop.iterations(range(1, 100)):
            if number == 3:
                loop.log_text("note", "text")
                loop.log_file("model", "model.pt")
                Path("model.pt").write_bytes(b"2")
    note, model = [event for event in recorder.events if event.name == "artifact"]
    path = Path(model.details["path"])
    assert (model.iteration, path.name) == (note.iteration, "model.pt")
    assert path.read_bytes() == b"1" * (8 << 20)


def test_a_pipe_is_refused_without_waiting_for_a_writer():
    os.mkfifo("pipe")
    for kind in ("file", "image"):
        with pytest.raises(ValueError, match="a pipe"):
            logged(kind, "pipe")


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
