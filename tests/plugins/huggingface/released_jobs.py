"""Jobs over each format of files, whose positions release 0.1.0 saved in `released.json`.

`python -m tests.plugins.huggingface.released_jobs` writes that file again; run it only under that release.
"""

import io
import json
import os
import tarfile
import tempfile
import zipfile
from pathlib import Path

from trainhooks import Hooks

SAVED = Path(__file__).with_name("released.json")


def tar(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, content in dict(members).items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return sink.getvalue()


def zipped(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return sink.getvalue()


def images(*folders):
    return {f"{folder}/{at}.png": f"{folder} {at}".encode() for folder in folders for at in range(6)}


def lines(form, encoding="utf-8"):
    return "".join(form % number + "\n" for number in range(12)).encode(encoding)


WESTERN = {"a.csv": b"word\n" + lines("café%d", "cp1252")}
# For each: its files, its source and its options.
JOBS = {
    "text": ({"a.txt": lines("a%d"), "b.txt": lines("b%d", "utf-16")}, ".", {}),
    "csv": ({"a.csv": b"a;b\n" + lines("%d;1,5")}, "a.csv", {"decimal": ",", "types": {"a": "string"}}),
    "headless csv": ({"a.csv": lines("%d,x")}, "a.csv", {"column_names": ("a", "b")}),
    "cp1252, detected": (WESTERN, "a.csv", {}),
    "cp1252, named": (WESTERN, "a.csv", {"encoding": "cp1252"}),
    "json": ({"a.jsonl": lines('{"v": {"k%d": 1}}')}, "a.jsonl", {"types": {"v": "json"}}),
    "tar": ({"a.tar": tar((f"{at}.cls", b"1") for at in range(12))}, "a.tar", {}),
    "zipped csv": ({"a.zip": zipped({"rows": b"a\n" + lines("x%d")})}, "a.zip", {"format": "csv"}),
    "classes": (images("train/cat", "train/dog", "test/ant"), ".", {"split": "train"}),
    "nested classes": (images("cat/young", "dog"), ".", {}),
    "images by glob": (images("cat", "dog"), "*/*.png", {}),
    "images in a zip": ({"a.zip": zipped(images("d/cat", "d/dog"))}, "zip://d::a.zip", {}),
    "captions": (
        images("a", "b") | {"metadata.csv": b"file_name,caption\n" + lines("b/%d.png,x")[:60]},
        ".",
        {"format": "imagefolder"},
    ),
}


def run(name, state=None, **more):
    """Each batch's first column, and the state after the first batch. It writes to the working directory."""
    files, source, options = JOBS[name]
    for path, content in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content)
    hooks = Hooks(["huggingface"])
    stream = hooks.read_dataset(source, batch_size=2, shuffle=True, **options, **more)
    if state:
        hooks.load_state_dict(state)
    batches = []
    states = []
    with hooks.loop() as loop:
        for table in loop.iterations(stream):
            batches.append(str(table[0].to_pylist()))
            states.append(hooks.state_dict())
    return batches, states[:2][-1]


if __name__ == "__main__":
    entries = []
    for name in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            state = run(name)[1]
            entries.append(f"{json.dumps(name)}: {json.dumps({'state': state, 'rest': run(name, state)[0]})}")
    SAVED.write_text("{\n" + ",\n".join(entries) + "\n}\n")
