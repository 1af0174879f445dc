"""`trainhooks plot`."""

from __future__ import annotations

import math
import os
import warnings
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trainhooks import require_extra
from trainhooks._values.errors import suggest

from ._summary import Series, SeriesKey, Summary, labels_for
from ._terminal import journals_argument, printable, warn

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 24
MAX_JOURNALS = 30
_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_LINES = ("-", "--", ":")
# An axis cannot span more than a float can hold.
_LARGEST = 1e150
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
@click.option(
    "-m",
    "--metric",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="Only these metrics, such as loss or 'val/*'. May be repeated.",
)
def plot(journals: list[Path], output: Path, patterns: tuple[str, ...]) -> None:
    """Draw the curves of journals, one panel for each metric.

    JOURNALS are .jsonl files, or folders of them.
    """
    if output.suffix.lower() not in _FORMATS:
        raise click.BadParameter(f"the name must end in one of {', '.join(_FORMATS)}", param_hint="--output")
    if len(journals) > MAX_JOURNALS:
        raise click.UsageError(f"one image holds {MAX_JOURNALS} journals, not {len(journals)}: name fewer")
    require_extra("plot", "matplotlib")
    import matplotlib

    summaries = [Summary(path) for path in journals]
    panels = _choose(summaries, patterns)
    output.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as caught:  # type: ignore[arg-type]
        warnings.simplefilter("always")
        draw(summaries, panels).savefig(output, dpi=130)
    if any("missing from font" in str(warning.message) for warning in caught):
        warn("the font lacks some characters of the names: set font.family in matplotlibrc")
    click.echo(printable(f"Wrote {output}"))


def _choose(summaries: list[Summary], patterns: tuple[str, ...]) -> dict[SeriesKey, str]:
    keys = list(dict.fromkeys(key for summary in summaries for key in summary.series))
    if not keys:
        raise click.ClickException("there are no metrics in these journals")
    keys.sort(key=lambda key: key[0] == "system")
    labels = labels_for(keys)
    for pattern in patterns:
        if not any(_matches(key, pattern) for key in keys):
            hint = suggest(pattern, list(labels.values())[:100])
            raise click.BadParameter(
                printable(f"no metric matches {pattern!r}. {hint}"), param_hint="--metric"
            )
    keys = [key for key in keys if not patterns or any(_matches(key, pattern) for pattern in patterns)]
    if len(keys) > MAX_PANELS:
        warn(f"drawing the first {MAX_PANELS} of {len(keys)} metrics: choose others with --metric")
    return {key: labels[key] for key in keys[:MAX_PANELS]}


def _matches(key: SeriesKey, pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in (key[1], f"{key[0]}/{key[1]}"))


def draw(summaries: list[Summary], panels: dict[SeriesKey, str]) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import MaxNLocator

    columns = min(math.ceil(math.sqrt(len(panels))) if len(panels) != 3 else 3, 4)
    rows = math.ceil(len(panels) / columns)
    legend_columns = max(columns - 1, 1)
    legend_rows = math.ceil((len(summaries) + 1) / legend_columns)
    figure = Figure(
        figsize=(max(4.2 * columns, 6), 2.9 * rows + 0.2 * legend_rows + 0.2), layout="constrained"
    )
    # Neighbours differ in dashes too, so that one curve does not hide an equal one.
    looks: list[tuple[str, Any]] = [(f"C{index % 10}", _LINES[index % 3]) for index in range(len(summaries))]
    any_marked = False
    for position, (key, label) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set_title(_short(label, 44), loc="left", fontweight="bold")
        axes.set_xlabel("iteration")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        for summary, look in zip(summaries, looks, strict=True):
            if key in summary.series:
                any_marked |= _draw_series(axes, summary.series[key], *look)
    handles = [Line2D([], [], color=color, linestyle=style) for color, style in looks]
    names = _names([summary.path for summary in summaries])
    if any_marked:
        handles.append(Line2D([], [], color="black", marker="x", linestyle=""))
        names.append("first NaN, infinite or huge value")
    figure.legend(handles, names, loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def _draw_series(axes: Axes, series: Series, color: str, style: str) -> bool:
    """Returns whether a value was marked instead of drawn."""
    curve = series.curve()
    drawn = [point for point in curve if abs(point.value) < _LARGEST]
    is_sparse = len(drawn) <= 50
    axes.plot(
        [point.iteration for point in drawn],
        [point.value for point in drawn],
        color=color,
        linestyle=style,
        marker="o" if is_sparse else "",
        markersize=3.5,
        linewidth=1.4 if is_sparse else 0.8,
        alpha=0.9,
    )
    unfit = [point.iteration for point in curve if abs(point.value) >= _LARGEST]
    if series.first_non_finite is not None:
        unfit.append(series.first_non_finite)
    if unfit:
        axes.plot([min(unfit)], [0.97], "x", color=color, transform=axes.get_xaxis_transform())
    return bool(unfit)


def _names(paths: list[Path]) -> list[str]:
    """Each journal's path, less the folder that they all share."""
    full = [os.path.abspath(path) for path in paths]
    shared = os.path.commonpath([os.path.dirname(path) for path in full])
    return [_short(os.path.relpath(path, shared).removesuffix(".jsonl"), 70) for path in full]


def _short(text: str, limit: int) -> str:
    text = printable(text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-(limit // 2 - 1) :]}"
