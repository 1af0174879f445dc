import math
import re
from pathlib import Path

import pytest

from tests.support.tracking import VERSION_1, train
from trainhooks import Hooks
from trainhooks._journal.lineage import Lineage
from trainhooks.cli._curves import make_curve
from trainhooks.cli._plot import draw, read_traces
from trainhooks.plugins.journal import Journal

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def curves_in(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def job(params=None, tokens=()):
    with Hooks([journal := Journal()], params=params).loop() as loop:
        for iteration in loop.iterations(range(1, 6)):
            loop.log_metrics({"train_loss": iteration})
            if iteration in tokens:
                loop.log_metrics({"tokens": tokens[iteration]}, "system")
        loop.log_metrics({"val/loss": 9}, "val")
    return journal.path


@pytest.mark.slow
def test_curves_are_drawn_against_a_metric_that_is_logged_less_often(command):
    paths = [job(tokens={2: 100, 4: 400}), job()]
    (axes,) = draw(*read_traces(Lineage(paths).jobs(), x="system/tokens")).axes
    assert curves_in(axes) == [[[50, 1], [100, 2], [250, 3], [400, 4], [500, 5]], [[500, 9]]]
    assert "is left out: it has no metric tokens" in command("plot", "journals", "--x", "tokens").stderr
    assert "Did you mean 'system/tokens'" in command("plot", *paths, "--x", "system/token", status=2).stderr


def test_a_job_without_a_name_is_known_by_its_params_or_its_start():
    def names(*paths):
        return [trace.name for trace in read_traces(Lineage(paths).jobs())[0]]

    assert names(job({"lr": 0.1, "same": 1}), job({"lr": 0.2, "same": 1})) == ["lr=0.1", "lr=0.2"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d", names(job())[0])


def test_a_file_that_is_no_journal_is_left_out_with_a_warning(command):
    job()
    Path("journals/rows.jsonl").write_text('{"text": "a row"}\n')
    result = command("compare", "journals")
    assert len(result.stdout.splitlines()) == 2
    assert "rows.jsonl" in result.stderr
    assert "no runs" in command("compare", "journals/rows.jsonl", status=1).stderr


@pytest.mark.slow
def test_each_metric_has_a_panel_and_each_journal_a_curve(command):
    train(Hooks([journal := Journal()]), epochs=1, batches=2)
    figure = draw(*read_traces([*Lineage([journal.path]).jobs(), *Lineage([VERSION_1]).jobs()], ("loss",)))
    (axes,) = figure.axes
    assert axes.get_title("left") == "loss"
    assert [text.get_text() for text in axes.get_legend().texts] == ["train/loss", "val/loss"]
    # The third marks the NaN.
    assert curves_in(axes) == [[[1, 1], [2, 0.5]], [[1, 0.75], [2, 0.5]], [[3, 0.97]], [[2, -1]]]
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
