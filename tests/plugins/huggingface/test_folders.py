"""Which files of a folder make a split."""

import pytest

from tests.streams.data import read, rows_of
from trainhooks import ConfigError

SHARDED = [f"data/{name}-00000-of-00001.csv" for name in ("train", "train_sft", "test_sft", "unsupervised")]
CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: a.csv}, {split: holdout, path: ["./b*.csv"]}]
- config_name: french
  data_dir: fr
- config_name: absent
  data_files: de/*
---
"""


@pytest.fixture
def chosen(write):
    def files_read(names, **options):
        return [
            row["file"] for row in rows_of(read(write({one: f"file\n{one}\n" for one in names}), **options))
        ]

    return files_read


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        (["train/a.csv", "test/train_like.csv"], "train", [0]),
        (["train/a.csv", "test/train_like.csv"], "test", [1]),
        (SHARDED, "train", [0]),
        (SHARDED, "test_sft", [2]),
        (SHARDED, "unsupervised", [3]),
        (SHARDED[1:3], "train", [0]),
        (["Train.csv", "Test.csv"], "train", [0]),
        (["split=train/a.csv", "split=test/a.csv"], "test", [1]),
        (["train/a.csv", "train_more.csv", "test.csv"], "train", [0, 1]),
        (["data/train-00000-of-00001.csv", "data/val-00000-of-00001.csv"], "validation", [1]),
        (["data/my-set-00000-of-00002.csv", "data/my-set-00001-of-00002.csv"], None, [0, 1]),
        (["data/part-00000-of-00002.csv", "data/part-00001-of-00002.csv"], "train", [0, 1]),
        (["train/bus/a.csv", "train/eval/b.csv", "test/train/c.csv"], "train", [0, 1]),
        (["training_data/train/a.csv", "training_data/val/b.csv"], "train", [0]),
        (["extra.csv", "train.csv"], None, [0, 1]),
        (["contest.csv", "latest.csv"], "train", [0, 1]),
    ],
)
def test_splits_by_name(chosen, names, split, expected):
    assert chosen(names, split=split) == [names[at] for at in expected]


@pytest.mark.parametrize("names", [SHARDED, ["train/a.csv", "test.csv"], ["TRAIN.csv", "TEST.csv"]])
def test_several_splits_are_never_read_as_one(chosen, names):
    with pytest.raises(ConfigError, match="several splits"):
        chosen(names)


def test_a_file_in_two_splits_is_logged(chosen, caplog):
    assert chosen(["train.csv", "train_eval.csv"], split="train") == ["train.csv", "train_eval.csv"]
    assert "train_eval.csv" in caplog.text


def test_a_card_decides(write, chosen):
    write({"README.md": CARD})
    names = ["a.csv", "b1.csv", "b2.csv", "fr/train.csv", "fr/test.csv"]
    assert chosen(names, split="train") == ["a.csv"]
    assert chosen(names, split="holdout") == ["b1.csv", "b2.csv"]
    assert chosen(names, config="french", split="test") == ["fr/test.csv"]
    with pytest.raises(ConfigError, match=r"config=.*\['default', 'french'\]"):
        chosen(names, config="absent")
    write({"README.md": "---\nconfigs: [\n---\n"})
    with pytest.raises(ValueError, match=r"README\.md"):
        chosen(names)


def test_text_tars_and_images_do_not_displace_tables(write, chosen):
    folder = write({"a.txt": "one\n", "b.txt": "two\n", "logo.png": b"x"})
    assert rows_of(read(folder)) == [{"text": "one"}, {"text": "two"}]
    assert chosen(["rows.csv"]) == ["rows.csv"]
    assert rows_of(read(folder, format="text")) == [{"text": "one"}, {"text": "two"}]
