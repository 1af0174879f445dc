"""Text, WebDataset tars and image folders."""

import gzip
import io
import json
import tarfile

import datasets
import pytest
from PIL import Image

from tests.streams.data import read, rows_of
from trainhooks import Hooks


def tar(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return sink.getvalue()


SOURCES = {
    "text": {f"{at}.txt": "".join(f"{at} {line}\n" for line in range(40)) for at in range(3)},
    "tar": {f"{at}.tar": tar({f"{at}-{row}.cls": b"1" for row in range(40)}) for at in range(3)},
    "images": {f"{at}/{row}.png": f"{at} {row}" for at in range(3) for row in range(40)},
}


@pytest.mark.parametrize("kind", SOURCES)
def test_shuffle_ranks_and_resume(write, kind):
    folder = write(SOURCES[kind])

    def train(rank, state=None):
        hooks, steps, saved = Hooks(["huggingface"]), [], None
        stream = hooks.read_dataset(folder, shuffle=True, shuffle_window=16, batch_size=6)
        if state:
            hooks.load_state_dict(state)
        with hooks.loop(rank=rank, world_size=2) as loop:
            for _ in loop.epochs(1):
                for table in loop.iterations(stream):
                    steps.append(table.to_pylist())
                    saved = hooks.state_dict() if len(steps) == 3 else saved
        return steps, saved

    (first, saved), (second, _) = train(0), train(1)
    seen, stored = (
        [str(row) for step in first + second for row in step],
        list(map(str, rows_of(read(folder)))),
    )
    assert seen != stored
    assert sorted(seen) == sorted(stored) == sorted(set(stored))
    assert train(0, saved)[0] == first[3:]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_row_for_each_line(write, encoding, newline):
    lines = ['Zoë, "one"', "", " 007\t", "last"]
    folder = write({"a.txt.gz": gzip.compress(newline.join(lines).encode(encoding))})
    assert rows_of(read(folder / "a.txt.gz")) == [{"text": line} for line in lines]


def test_a_row_for_each_key_of_a_tar(write):
    content = tar(
        {
            "x/a.txt": b"one",
            "x/._a.txt": b"\xff",
            "x/a.cls": b"7",
            "x/a.json": b'{"k": 1}',
            "x/b.left.jpg": b"pixels",
            "x/b.json": b'{"m": "n"}',
            "x/b.pkl": b"raw",
        }
    )
    first, second = rows_of(read(write({"a.tar.gz": gzip.compress(content)})))
    assert first == {
        "__key__": "x/a",
        "txt": "one",
        "cls": 7,
        "json": {"k": 1},
        "left.jpg": None,
        "pkl": None,
    }
    assert second["left.jpg"] == {"bytes": b"pixels", "path": "x/b.left.jpg"}
    assert (second["json"], second["pkl"]) == ({"m": "n"}, b"raw")


@pytest.mark.parametrize("length", [100, 513, 1024, 1100])
def test_a_tar_that_is_cut_short_is_refused(write, length):
    with pytest.raises(ValueError, match=r"a\.tar as a tar archive"):
        read(write({"a.tar": tar({"a.txt": b"one", "b.txt": b"two"})[:length]}))


def test_labels_agree_between_splits(write):
    folder = write({"train/cat/a.png": "1", "train/dog/b.JPG": "2", "test/dog/c.png": "3"})
    assert [(row["image"]["bytes"], row["label"]) for row in rows_of(read(folder, split="train"))] == [
        (b"1", 0),
        (b"2", 1),
    ]
    assert rows_of(read(folder, split="test")) == [{"image": {"bytes": b"3", "path": "c.png"}, "label": 1}]


def test_images_with_metadata(write):
    captions = [{"file_name": "./b.png", "caption": "two"}, {"file_name": "a.png", "caption": "one"}]
    folder = write({"a.png": "1", "b.png": "2", "metadata.jsonl": "\n".join(map(json.dumps, captions))})
    assert rows_of(read(folder)) == captions
    found = [(row["image"]["bytes"], row["caption"]) for row in rows_of(read(folder, format="imagefolder"))]
    assert found == [(b"2", "two"), (b"1", "one")]
    (folder / "a.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"names a\.png"):
        read(folder, format="imagefolder")


def test_the_librarys_image_folder_gives_the_bytes(tmp_path):
    Image.new("RGB", (2, 2)).save(tmp_path / "a.png")
    dataset = datasets.load_dataset("imagefolder", data_dir=str(tmp_path), split="train", streaming=True)
    assert [row["image"]["bytes"] for row in rows_of(read(dataset))] == [(tmp_path / "a.png").read_bytes()]
