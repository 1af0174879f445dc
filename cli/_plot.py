"""`trainhooks plot`."""

from __future__ import annotations

import math
import os
import warnings
from array import array
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from trainhooks import require_extra
from trainhooks._journal.history import JobScan
from trainhooks._journal.lineage import Job, Lineage
from trainhooks._journal.scan import SeriesKey

from ._curves import Curve, is_sparse, make_curve
from ._summary import Point, labels_for
from ._terminal import check_patterns, is_chosen, journals_argument, metric_option, printable, warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 24
MAX_JOBS = 30
_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_LINES = ("-", "--", ":")
# Names are text, never formulas, whatever the user's matplotlibrc says.
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
}


@click.command()
@journals_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="curves.png",
    show_default=True,
    help="The image to write: .png, .svg, .pdf or .jpg.",
)
@metric_option
@click.option(
    "--smooth",
    "smoothing",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.0,
    metavar="WEIGHT",
    help="Draw a moving average over the curves. WEIGHT is that of the past, such as 0.9.",
)
def plot(journals: list[Path], output: Path, patterns: tuple[str, ...], smoothing: float) -> None:
    """Draw one panel for each metric, with one curve for each job.

    JOURNALS are .jsonl files, or folders of them.
    """
    if output.suffix.lower() not in _FORMATS:
        raise click.BadParameter(f"the name must end in one of {', '.join(_FORMATS)}", param_hint="--output")
    jobs = Lineage(journals).jobs()
    if len(jobs) > MAX_JOBS:
        raise click.UsageError(f"one image holds {MAX_JOBS} jobs, not {len(jobs)}: name fewer journals")
    require_extra("plot", "matplotlib")
    import matplotlib

    traces, panels = read_traces(jobs, patterns, smoothing)
    output.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:  # type: ignore[arg-type]
        warnings.simplefilter("always")
        draw(traces, panels).savefig(output, dpi=130)
    if any("missing from font" in str(warning.message) for warning in caught):
        warn("the font lacks some characters of the names: set font.family in matplotlibrc")
    click.echo(printable(f"Wrote {output}"))


class Trace(NamedTuple):
    """What is drawn of one job."""

    name: str
    resumes: list[int]
    curves: dict[SeriesKey, Curve]


def read_traces(
    jobs: list[Job], patterns: tuple[str, ...] = (), smoothing: float = 0.0
) -> tuple[list[Trace], dict[SeriesKey, str]]:
    """The jobs' traces, and the panels' titles. Only points that may get a panel are kept in memory."""
    kept: dict[SeriesKey, bool] = {}
    chosen: Counter[bool] = Counter()  # apart for system metrics, whose panels come last
    curves = []
    for job in jobs:
        points: dict[SeriesKey, tuple[array[int], array[float]]] = {}
        for key, rows, values in JobScan(job):
            if key not in kept:
                chosen[key[0] == "system"] += (matches := is_chosen(key, patterns))
                kept[key] = matches and chosen[key[0] == "system"] <= MAX_PANELS
            if kept[key]:
                iterations, numbers = points.setdefault(key, (array("q"), array("d")))
                iterations += rows.iteration
                numbers += values
        curves.append({key: make_curve(*pair, smoothing) for key, pair in points.items()})
    if not kept:
        raise click.ClickException("there are no metrics in these journals")
    labels = labels_for(sorted(kept, key=lambda key: key[0] == "system"))
    check_patterns(patterns, labels)
    if chosen.total() > MAX_PANELS:
        warn(f"drawing the first {MAX_PANELS} of {chosen.total()} metrics: choose others with --metric")
    resumes = [[run.iteration for run, _ in job.line[1:] if run.is_fit] for job in jobs]
    traces = [Trace(*parts) for parts in zip(_names(jobs), resumes, curves, strict=True)]
    return traces, dict([(key, label) for key, label in labels.items() if kept[key]][:MAX_PANELS])


def draw(traces: list[Trace], panels: dict[SeriesKey, str]) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    # Past ten, colours repeat and dashes tell jobs apart. With few, dashes show a curve on an equal one.
    looks: list[tuple[str, Any]] = [
        (f"C{index % 10}", _LINES[index if len(traces) <= 3 else index // 10]) for index in range(len(traces))
    ]
    legend = [
        (Line2D([], [], color=c, linestyle=s), trace.name)
        for (c, s), trace in zip(looks, traces, strict=True)
    ]
    if any(trace.resumes for trace in traces):
        legend.append((Line2D([], [], color="black", marker="^", linestyle=""), "resumed here"))
    if any(curve.first_unfit is not None for t in traces for key, curve in t.curves.items() if key in panels):
        legend.append(
            (Line2D([], [], color="black", marker="x", linestyle=""), "first NaN, infinite or huge value")
        )

    columns = min(math.ceil(math.sqrt(len(panels))) if len(panels) != 3 else 3, 4)
    rows, width = math.ceil(len(panels) / columns), max(4.2 * columns, 6)
    legend_columns = max(int(width / (0.7 + 0.08 * max(len(name) for _, name in legend))), 1)
    legend_rows = math.ceil(len(legend) / legend_columns)
    figure = Figure(figsize=(width, 2.9 * rows + 0.2 * legend_rows + 0.2), layout="constrained")
    for position, (key, label) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set_title(_short(label, 44), loc="left", fontweight="bold")
        axes.set_xlabel("iteration")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 2.5, 5, 10]))
        for trace, look in zip(traces, looks, strict=True):
            if key in trace.curves:
                _draw_curve(axes, trace.curves[key], trace.resumes, *look)
    figure.legend(*zip(*legend, strict=True), loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def _draw_curve(axes: Axes, curve: Curve, resumes: list[int], color: str, style: str) -> None:
    def line(points: list[Point], **look: Any) -> None:
        axes.plot(
            [point.iteration for point in points], [point.value for point in points], color=color, **look
        )

    if curve.smoothed:
        line(curve.points, linewidth=0.6, alpha=0.12, zorder=1.9)
        line(curve.smoothed, linestyle=style, linewidth=1.3)
    elif is_sparse(curve.points):
        line(curve.points, linestyle=style, marker="o", markersize=3.5, linewidth=1.4, alpha=0.9)
    else:
        line(curve.points, linestyle=style, linewidth=0.8, alpha=0.9)
    on_the_edge = axes.get_xaxis_transform()
    if curve.first_unfit is not None:
        axes.plot([curve.first_unfit], [0.97], "x", color=color, transform=on_the_edge)
    if resumes and len(curve.points) > 1:
        axes.plot(resumes, [0.02] * len(resumes), "^", color=color, transform=on_the_edge)
        axes.vlines(resumes, 0, 1, color=color, linewidth=0.6, alpha=0.4, transform=on_the_edge)


def _names(jobs: list[Job]) -> list[str]:
    """Each job's name or, without one, its first journal's path less the folder that they all share."""
    paths = [os.path.abspath(job.line[0].entry.path) for job in jobs]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    names = [
        _short(job.name or os.path.relpath(path, shared).removesuffix(".jsonl"), 70)
        for job, path in zip(jobs, paths, strict=True)
    ]
    return [
        name if names.count(name) == 1 else f"{name} ({printable(job.id[:8])})"
        for name, job in zip(names, jobs, strict=True)
    ]


def _short(text: str, limit: int) -> str:
    text = printable(text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-(limit // 2 - 1) :]}"
