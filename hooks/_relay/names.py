"""Gives each series a chart of its own."""

from __future__ import annotations

from collections.abc import Collection

from .._values.logging import get_logger

log = get_logger("trainhooks")


def choose_chart(
    series: list[str], owners: dict[str, list[str]], written: Collection[tuple[str, str]], *, prefix: bool
) -> str:
    """The chart of a series, which is its stage, its name, and "metric" or an artifact's kind.

    `owners` has the series of each chart so far, and gains this one. `written` has stages and names that
    the user is known to log: a chart that is still free is kept for the series that was given that name.
    """
    stage, name, _ = series
    prefixed = f"{stage}/{name}"
    wanted = prefixed if prefix and not name.startswith(f"{stage}/") else name
    chart = wanted
    while owners.get(chart) != series:
        is_kept_free = chart != name and (stage, chart) in written
        if chart in owners or is_kept_free:
            chart = prefixed if chart == name else f"{chart}_"
            continue
        owners[chart] = series
        if chart != wanted:
            log.warning(f"{name!r} of the stage {stage!r} is charted as {chart!r}, since {wanted!r} is taken")
    return chart
