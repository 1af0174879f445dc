"""The recipe's commands and code, as they stand on its page."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.project.test_docs import ROOT, code_blocks
from tests.support.processes import run_forked, run_ranks
from trainhooks import read_history

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_empty_folder")]

PAGE = ROOT / "docs/recipes/changing-course.md"


def train(command):
    """Returns rank 0's log."""
    launcher, script = re.fullmatch(r"(.*) (changing_course.py .*)\n", command).groups()
    assert launcher == "torchrun --nproc-per-node 2"
    return run_ranks(*shlex.split(script))[0].stderr


def series(stage, name):
    (history,) = read_history("journals")
    return dict(history.series(name, stage))


def test_a_bad_document_is_found_and_skipped_and_the_mix_is_changed():
    example = Path(shutil.copy(ROOT / "examples/changing_course.py", "."))
    first, skipping, reweighted, plot = code_blocks(PAGE, "sh")
    plugins, decode = code_blocks(PAGE, "py")
    (warning,) = code_blocks(PAGE, "text")
    assert plugins in example.read_text()

    assert warning.strip() in train(first)
    assert "BUY#NOW!BUY#NOW!" in run_forked("-c", decode).stdout
    spoiled = series("train", "loss")

    assert re.findall(r"update skipped.* step=(\d+)", train(skipping)) == ["35", "36"]
    mended = series("train", "loss")
    assert [mended[step] == spoiled[step] for step in (35, 36)] == [True, False]

    train(reweighted)
    web, code = (series("system", f"stream/{name}/rows") for name in ("web", "code"))
    assert code[70] - code[50] > 3 * (web[70] - web[50]) > 0
    assert list(series("train", "loss")) == list(range(1, 71))
    assert series("system", "tokens")[70] == 70 * 2 * 8 * 64

    run_forked("-m", "trainhooks.cli", *shlex.split(plot)[1:])
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")
