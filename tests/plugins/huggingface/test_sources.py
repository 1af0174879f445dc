"""Text and WebDataset tars, and what they share with image folders."""

import gzip
import json
import tarfile

import pytest

from tests.plugins.huggingface.released_jobs import JOBS, SAVED, run, tar
from tests.streams.data import read, rows_of
from trainhooks import Hooks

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
    options = {"encoding": encoding} if encoding == "cp1252" else {}
    assert rows_of(read(folder / "a.txt.gz", **options)) == [{"text": line} for line in lines]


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


def test_only_a_line_break_ends_a_line(write):
    lines = ["a\u2028b\u2029c\x0bd\x85e", "  "]
    assert rows_of(read(write({"a.txt": "\n".join(lines), "empty.txt": ""}))) == [
        {"text": one} for one in lines
    ]


def test_a_tar_whose_samples_lie_apart_is_refused(write):
    content = tar((name, b"1") for name in ("1.jpg", "0.jpg", "1.txt", "0.txt"))
    with pytest.raises(ValueError, match=r"a\.tar, 1\.txt lies apart.*--sort=name"):
        read(write({"a.tar": content}))


def test_a_huge_member_is_refused_before_it_is_read(write):
    member = tarfile.TarInfo("a.txt")
    member.size = 4 << 30
    with pytest.raises(ValueError, match=r"a\.txt in .*a\.tar .* limit of 512 MB"):
        read(write({"a.tar": member.tobuf()}))


@pytest.mark.parametrize("name", JOBS)
def test_a_position_saved_by_release_0_1_0_gives_the_rows_that_it_gave_there(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = json.loads(SAVED.read_text())[name]
    upgrade_step = {"encoding": "cp1252"} if name == "cp1252, detected" else {}
    assert run(name, saved["state"], **upgrade_step)[0] == saved["rest"]
