"""`trainhooks plot`."""

from __future__ import annotations

import math
import os
import re
import warnings
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from trainhooks import require_extra
from trainhooks._journal.format import SeriesKey
from trainhooks._journal.history import JobScan
from trainhooks._journal.lineage import Job

from ._curves import Curve, along, is_sparse, make_curve
from ._journals import check_patterns, differing_params, is_chosen, jobs_in, journals_argument, metric_option
from ._summary import Point, labels_for
from ._terminal import printable, warn, when

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 24
MAX_JOBS = 30
_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_LINES = ("-", "--", ":")
_MARKERS = "osDvP*"
# The name that a journal gets by itself, which tells a reader nothing.
_STAMP = r"\d{8}-\d{9}-[\w-]+$"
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
@click.option("--x", metavar="METRIC", help="Draw against this metric, such as system/tokens.")
def plot(
    journals: list[Path], output: Path, patterns: tuple[str, ...], smoothing: float, x: str | None
) -> None:
    """Draw one panel for each metric, with its training and validation curves for each job.

    JOURNALS are .jsonl files, or folders of them.
    """
    if output.suffix.lower() not in _FORMATS:
        raise click.BadParameter(f"the name must end in one of {', '.join(_FORMATS)}", param_hint="--output")
    jobs = jobs_in(journals)
    if len(jobs) > MAX_JOBS:
        raise click.UsageError(f"one image holds {MAX_JOBS} jobs, not {len(jobs)}: name fewer journals")
    require_extra("plot", "matplotlib")
    import matplotlib

    traces, panels = read_traces(jobs, patterns, smoothing, x)
    output.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:  # type: ignore[arg-type]
        warnings.simplefilter("always")
        draw(traces, panels, x or "iteration").savefig(output, dpi=130)
    if any("missing from font" in str(warning.message) for warning in caught):
        warn("the font lacks some characters of the names: set font.family in matplotlibrc")
    click.echo(printable(f"Wrote {output}"))


class Trace(NamedTuple):
    """What is drawn of one job."""

    name: str
    resumes: list[int]
    curves: dict[SeriesKey, Curve]
    to_x: Callable[[Sequence[int]], Any]  # from iterations


Panels = dict[str, dict[SeriesKey, str]]  # by title, the labels of the metrics in each


def read_traces(
    jobs: list[Job], patterns: tuple[str, ...] = (), smoothing: float = 0.0, x: str | None = None
) -> tuple[list[Trace], Panels]:
    """Only points that may get a panel are kept in memory."""
    kept: dict[SeriesKey, bool] = {}
    titles: dict[bool, dict[str, int]] = {False: {}, True: {}}  # apart for system metrics, which come last
    curves = []
    scans = list(map(JobScan, jobs))
    for scan in scans:
        points: dict[SeriesKey, tuple[array[int], array[float]]] = {}
        for key, rows, values in scan:
            if key not in kept:
                places = titles[key[0] == "system"]
                kept[key] = _is_axis(key, x) or (
                    is_chosen(key, patterns) and places.setdefault(_title(key), len(places)) < MAX_PANELS
                )
            if kept[key]:
                iterations, numbers = points.setdefault(key, (array("q"), array("d")))
                iterations += rows.iteration
                numbers += values
        curves.append({key: make_curve(*pair, smoothing) for key, pair in points.items()})
    labels = labels_for(kept)
    check_patterns(patterns, labels)
    check_patterns([x] if x else [], labels, option="--x")
    chosen = [*titles[False], *titles[True]]
    if not chosen:
        raise click.ClickException("there are no metrics to draw in these journals")
    if len(chosen) > MAX_PANELS:
        warn(f"drawing the first {MAX_PANELS} of {len(chosen)} metrics: choose others with --metric")
    panels = {
        title: {key: label for key, label in labels.items() if kept[key] and _title(key) == title}
        for title in chosen[:MAX_PANELS]
    }
    traces = []
    for job, name, own in zip(jobs, _names(jobs, [scan.params for scan in scans]), curves, strict=True):
        end = max((curve.points[-1].iteration for curve in own.values() if curve.points), default=0)
        axes = [curve.points for key, curve in own.items() if _is_axis(key, x) and curve.points]
        if len(axes) > 1:
            raise click.BadParameter("several metrics match: give the stage too", param_hint="--x")
        if x and not axes:
            warn(f"{name} is left out: it has no metric {x}")
        else:
            resumes = [part.entry.iteration for part in job.line[1:] if part.entry.is_fit]
            traces.append(Trace(name, resumes, own, along(axes[0], end) if axes else list))
    return traces, panels


def _is_axis(key: SeriesKey, x: str | None) -> bool:
    return x is not None and is_chosen(key, [x])


def _title(key: SeriesKey) -> str:
    """`loss` for the `loss` of any stage, and for the `val_loss` and `val/loss` of the stage `val`."""
    stage, name, _ = key
    return f"system/{name}" if stage == "system" else re.sub(f"^{re.escape(stage)}[_/](?=.)", "", name)


def draw(traces: list[Trace], panels: Panels, x_label: str = "iteration") -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    # Past ten, colours repeat and dashes tell jobs apart. With few, dashes show a curve on an equal one.
    looks: list[dict[str, Any]] = [
        {"color": f"C{index % 10}", "linestyle": _LINES[index if len(traces) <= 3 else index // 10]}
        for index in range(len(traces))
    ]
    legend = [(Line2D([], [], **look), trace.name) for look, trace in zip(looks, traces, strict=True)]
    if any(trace.resumes for trace in traces):
        legend.append((Line2D([], [], color="black", marker="^", linestyle=""), "resumed here"))
    if any(curve.first_unfit is not None for trace in traces for curve in trace.curves.values()):
        legend.append(
            (Line2D([], [], color="black", marker="x", linestyle=""), "first NaN, infinite or huge value")
        )

    columns = min(math.ceil(math.sqrt(len(panels))) if len(panels) != 3 else 3, 4)
    rows = math.ceil(len(panels) / columns)
    width = max(4.2 * columns, 6)
    legend_columns = max(int(width / (0.7 + 0.08 * max((len(name) for _, name in legend), default=0))), 1)
    legend_rows = math.ceil(len(legend) / legend_columns)
    figure = Figure(figsize=(width, 2.9 * rows + 0.2 * legend_rows + 0.2), layout="constrained")
    for position, (title, labels) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set_xlabel(_short(x_label, 44))
        is_whole = x_label == "iteration"
        axes.xaxis.set_major_locator(
            MaxNLocator(5, integer=is_whole, min_n_ticks=1, steps=[1, 2, 2.5, 5, 10])
        )
        _draw_panel(axes, title, labels, list(zip(traces, looks, strict=True)))
    figure.legend(*zip(*legend, strict=True), loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def _draw_panel(
    axes: Axes, title: str, labels: dict[SeriesKey, str], jobs: list[tuple[Trace, dict[str, Any]]]
) -> None:
    """Markers tell a panel's metrics apart. So do colours, if they are not needed for jobs."""
    from matplotlib.lines import Line2D

    legend = []
    for index, (key, label) in enumerate(labels.items()):
        own_look: dict[str, Any] = {"color": f"C{index % 10}"} if len(jobs) == 1 else {}
        if index:
            own_look |= {"marker": _MARKERS[index % len(_MARKERS)], "markerfacecolor": "white"}
        legend.append((Line2D([], [], **{"color": "grey", **own_look}), _short(label, 44)))
        for trace, look in jobs:
            if key in trace.curves:
                _draw_curve(axes, trace.curves[key], trace, look | own_look)
    if len(legend) > 1:
        axes.legend(*zip(*legend, strict=True), frameon=False)
    axes.set_title(_short(title, 44) if len(legend) > 1 else legend[0][1], loc="left", fontweight="bold")


def _draw_curve(axes: Axes, curve: Curve, trace: Trace, look: dict[str, Any]) -> None:
    def line(points: list[Point], **style: Any) -> None:
        axes.plot(
            trace.to_x([point.iteration for point in points]), [point.value for point in points], **style
        )

    color = look["color"]
    if curve.smoothed:
        line(curve.points, color=color, linewidth=0.6, alpha=0.12, zorder=1.9)
        line(curve.smoothed, linewidth=1.3, markevery=0.1, **look)
    elif is_sparse(curve.points):
        line(curve.points, markersize=3.5, linewidth=1.4, alpha=0.9, **{"marker": "o", **look})
    else:
        line(curve.points, linewidth=0.8, alpha=0.9, markevery=0.1, **look)
    on_the_edge = axes.get_xaxis_transform()
    if curve.first_unfit is not None:
        axes.plot(trace.to_x([curve.first_unfit]), [0.97], "x", color=color, transform=on_the_edge)
    if trace.resumes and len(curve.points) > 1:
        resumes = trace.to_x(trace.resumes)
        axes.plot(resumes, [0.02] * len(resumes), "^", color=color, transform=on_the_edge)
        axes.vlines(resumes, 0, 1, color=color, linewidth=0.6, alpha=0.4, transform=on_the_edge)


def _names(jobs: list[Job], params: list[dict[str, Any]]) -> list[str]:
    """Each job's name. Without one, the params that set it apart, or else its folder and when it began."""
    paths = [os.path.abspath(job.line[0].entry.path) for job in jobs]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    differing = differing_params(params)
    names = []
    for job, path, own in zip(jobs, paths, params, strict=True):
        settings = [f"{name}={own[name]}" for name in differing if name in own]
        began = when(job.line[0].entry.time)[:16].replace("T", " ")
        place = re.sub(_STAMP, began, os.path.relpath(path, shared).removesuffix(".jsonl"))
        names.append(_short(job.name or ", ".join(settings[:3]) or place, 70))
    return [
        name if names.count(name) == 1 else f"{name} ({printable(job.id[:8])})"
        for name, job in zip(names, jobs, strict=True)
    ]


def _short(text: str, limit: int) -> str:
    text = printable(text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-(limit // 2 - 1) :]}"
