import math
from pathlib import Path

import pytest

from tests.support.tracking import VERSION_1, train
from trainhooks import Hooks
from trainhooks._journal.lineage import Lineage
from trainhooks.cli._curves import make_curve
from trainhooks.cli._plot import draw, read_traces
from trainhooks.plugins.journal import Journal


@pytest.mark.slow
def test_each_metric_has_a_panel_and_each_journal_a_curve(command):
    train(Hooks([journal := Journal()]), epochs=1, batches=2)
    figure = draw(*read_traces([*Lineage([journal.path]).jobs(), *Lineage([VERSION_1]).jobs()], ("loss",)))
    curves = {
        axes.get_title("left"): [line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes
    }
    assert curves == {
        "train/loss": [[[1, 1], [2, 0.5]], [[1, 0.75], [2, 0.5]], [[3, 0.97]]],  # the last marks the NaN
        "val/loss": [[[2, -1]]],
    }
    command("plot", "journals", VERSION_1)
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    command("plot", VERSION_1, "-o", "new/a.png")
    assert "Not a directory" in command("plot", VERSION_1, "-o", "new/a.png/b/c.png", status=1).stderr


@pytest.mark.slow
def test_names_stay_text_and_wild_values_are_marked(command):
    import matplotlib

    with Hooks([journal := Journal()]).loop() as loop:
        for value in (1e308, -1e308, math.inf, 1.0):
            loop.log_metrics({r"$\nosuch{$": value, "<b>\x00損失": value, "other": 1.0}, stage="val")
    path = journal.path.rename("_$a$.jsonl")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        result = command("plot", path, "-o", "a.svg", "-m", "*[$>]*")
    picture = Path("a.svg").read_text()
    for text in (r"val/$\nosuch{$", r"val/&lt;b&gt;\x00損失", "_$a$", "first NaN"):
        assert f">{text}" in picture
    assert "val/other" not in picture
    assert "font lacks" in result.stderr


def test_a_long_curve_is_bounded_and_keeps_its_spikes():
    iterations = range(1, 50_001)
    curve = make_curve(
        iterations, [{12_345: 9.0, 40_001: -9.0}.get(i, math.sin(i)) for i in iterations]
    ).points
    assert len(curve) <= 2_001
    assert curve == sorted(curve)
    assert {(12_345, 9.0), (40_001, -9.0), (50_000, math.sin(50_000))} <= set(curve)
