"""Mixed and packed jobs on virtual ranks, whose positions were saved by commit 34fb527.

`python -m tests.streams.released_mixes` writes `released/mixes.json` again; run it only under that commit.
"""

import json
from pathlib import Path

from tests.streams.documents import EOS, numbers, texts, tokenize, train_all
from trainhooks.streams import mix

FILE = Path(__file__).with_name("released") / "mixes.json"


def sources(read):
    web = read(texts([1 + at * 7 % 11 for at in range(70)], 4), shuffle=True, name="web")
    code = read(texts([9] * 13, 3, 9000), shuffle=True, counted=False, name="code")
    return [web, code]


def pack(stream):
    return stream.pack(tokenize, length=5, eos=EOS)


JOBS = {
    "mixed, then packed": lambda read: pack(mix(sources(read), [0.7, 0.3])),
    "packed, then mixed": lambda read: mix(map(pack, sources(read)), [3, 1], seed=4),
    "nested, with a weight of 0": lambda read: pack(
        mix([read(texts([3] * 9, 2, 500)), mix(sources(read)), read(texts([2] * 20, 5, 700))], [0, 2, 1])
    ),
    "packed": lambda read: pack(sources(read)[0]),
    "plain, with rows left out": lambda read: read(numbers(0, 82, 7), shuffle=True),
}


def steps(name, count, ranks, state=None):
    return train_all(JOBS[name], count, ranks=ranks, step_rows=8, virtual_ranks=4, state=state)


if __name__ == "__main__":
    lines = []
    for name in JOBS:
        state = steps(name, 5, ranks=2)[1][-1]
        saved = {"state": state, "rest": steps(name, 12, ranks=4, state=state)[0]}
        lines.append(f"{json.dumps(name)}: {json.dumps(saved, separators=(',', ':'))}")
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
