"""Image folders: their labels, their splits and their zips."""

import json
import pickle
import re
import zipfile

import datasets
import fsspec
import pytest
from datasets.data_files import SPLIT_KEYWORDS
from datasets.packaged_modules.imagefolder.imagefolder import IMAGE_EXTENSIONS
from PIL import Image

from tests.plugins.huggingface.released_jobs import zipped
from tests.streams.data import read, rows_of
from trainhooks import ConfigError
from trainhooks.plugins.huggingface._io.names import SPLIT_WORDS, format_of


def labels(source, **options):
    """By each image's content, which is its path."""
    return {row["image"]["bytes"].decode(): row.get("label") for row in rows_of(read(source, **options))}


@pytest.fixture(params=["disk", "store", "zip", "zip://"])
def place(request, tmp_path, write):
    """Stores images whose content is their path, and gives the source. A slash ends an empty folder."""

    def store(paths):
        files = {path: path.encode() for path in paths if not path.endswith("/")}
        empty = [path for path in paths if path.endswith("/")]
        if request.param.startswith("zip"):
            archive = write({"d.zip": zipped(files | dict.fromkeys(empty, b""))}) / "d.zip"
            return archive if request.param == "zip" else f"zip://::{archive}"
        root = f"{'memory' if request.param == 'store' else 'file'}://{tmp_path}/d"
        filesystem, folder = fsspec.url_to_fs(root, auto_mkdir=True)
        filesystem.pipe({f"{folder}/{path}": content for path, content in files.items()})
        for path in empty:
            filesystem.makedirs(f"{folder}/{path}", exist_ok=True)
        return root

    return store


# For each: the split to read, the label of each image in it, and what else the folder holds.
LAYOUTS = {
    "odd names": (
        None,
        {"C/1.jfif": 0, "C#/_DSC2.JPG": 1, "D?/3.jpe": 2},
        [".trash/4.png", "__MACOSX/C/._1.jfif"],
    ),
    "an empty class": (None, {"ant/1.png": 0, "cat/2.png": 2}, ["bee/"]),
    "a class of another split": ("val", {"val/cat/1.png": 1}, ["train/ant/2.png", "train/cat/3.png"]),
    "a file called train": ("train", {"ink/car.png": 0, "ink/train.png": 0, "oil/car.png": 1}, []),
    "a class called train": (
        "train",
        {"train/bus/1.png": 0, "train/train/2.png": 1},
        ["test/bus/3.png", "test/train/4.png"],
    ),
    "its test images": (
        "test",
        {"test_set/bus/3.png": 0, "test_set/train/4.png": 1},
        ["train_set/bus/1.png", "train_set/train/2.png"],
    ),
    "classes named like splits": (
        None,
        {"ant/1.png": 0, "bullet_train/2.png": 1, "cat/3.png": 2, "dog/4.png": 3, "test_tube/5.png": 4},
        [],
    ),
    "splits below one": ("val", {"training_data/val/1.png": None}, ["training_data/train/2.png"]),
    "splits in file names": ("test", {"test_1.png": None}, ["train_1.png", "train_2.png"]),
    "splits within classes": (
        "test",
        {"cat/test/1.png": 0, "dog/test/2.png": 1},
        ["cat/train/3.png", "dog/train/4.png"],
    ),
    "uneven depths": (None, {"cat/1.png": 0, "cat/young/2.png": 0, "dog/a/b/3.png": 1}, []),
    "one inner name": (
        "train",
        {"train/cat/images/1.png": 0, "train/dog/images/2.png": 1},
        ["val/images/3.png"],
    ),
    "a class that is nested in another split": (
        "val",
        {"val/dog/1.png": 1},
        ["train/cat/young/2.png", "train/dog/3.png"],
    ),
    "an unlabelled split": ("test", {"test/1.png": None}, ["train/cat/2.png", "train/dog/3.png"]),
    "a stray image": (None, {"all/cat/1.png": 0, "all/dog/2.png": 1}, ["logo.png"]),
    "a split is no class": (None, {"extra/1.png": None, "train/a/2.png": None, "train/b/3.png": None}, []),
    "mostly no classes": (None, {"1.png": None, "2.png": None, "a/3.png": None, "b/4.png": None}, []),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(place, layout):
    split, expected, others = LAYOUTS[layout]
    assert labels(place([*expected, *others]), split=split) == expected


def test_a_split_that_is_read_alone_counts_the_classes_of_its_siblings(write):
    paths = ["train/ant/1.png", "train/bee/2.png", "train/cat/3.png", "val/cat/4.png", "test/all/5.png"]
    folder = write({path: path for path in paths})
    assert labels(folder / "val") == {"val/cat/4.png": 2}
    assert list(labels(folder / "train").values()) == [0, 1, 2]


@pytest.mark.parametrize("doubtful", ["train/1.png", "bus/test_shot.png"])
def test_a_name_that_may_or_may_not_be_a_split_is_refused(write, doubtful):
    folder = write({path: path for path in (doubtful, "car/2.png", "car/3.png")})
    with pytest.raises(ConfigError, match=f"{doubtful} may belong to a split"):
        read(folder, split="train")
    assert len(labels(folder)) == 3


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ({"logo.png": ""}, {}),
        ({"unsorted/cat/9.png": ""}, {"split": "train"}),
        ({"train/cat/9.svg": ""}, {}),
        ({"train/more.zip": ""}, {}),
        ({"train/metadata.csv": "file_name,n\ncat/1.png,1\n"}, {"format": "imagefolder"}),
    ],
    ids=str,
)
def test_an_image_that_is_left_out_is_counted(write, caplog, extra, options):
    read(write({"train/cat/1.png": "", "train/dog/2.png": ""}))
    assert not caplog.text
    read(write(extra), **options)
    assert re.search(r"images are left out.*count=1\b", caplog.text)


def test_the_suffixes_and_the_words_for_splits_are_the_librarys():
    assert {format_of(f"a{suffix}") for suffix in IMAGE_EXTENSIONS} == {"imagefolder"}
    assert {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words} == SPLIT_WORDS


@pytest.mark.parametrize("options", [{}, {"format": "imagefolder"}])
def test_zips_in_a_folder_are_folders(write, web, options):
    folder = write(
        {
            "train.zip": zipped({"cat/1.png": "1", "dog/2.png": "2"}),
            "test.png.zip": zipped({"dog/3.png": "3"}),
            "README.md": "",
        }
    )
    for source in (folder, folder / "*.zip"):
        assert labels(source, split="train", **options) == {"1": 0, "2": 1}
        assert labels(source, split="test", **options) == {"3": 1}
    stream = pickle.loads(pickle.dumps(read(f"{web}/train.zip", **options)))
    assert [row["label"] for row in rows_of(stream)] == [0, 1]


def test_a_broken_zip_is_named(write):
    with pytest.raises(ValueError, match=r"a\.zip"):
        read(write({"a.zip": zipped({"1.png": "1"})[:-9]}))


def test_a_zip_is_not_opened_again_for_each_image(place, monkeypatch):
    source = place([f"{number % 2}/{number}.png" for number in range(70)])
    opened = []
    original = zipfile.ZipFile.__init__
    monkeypatch.setattr(zipfile.ZipFile, "__init__", lambda *a, **k: opened.append(1) or original(*a, **k))
    assert len(labels(source)) == 70
    assert len(opened) < 10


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
