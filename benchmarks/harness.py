"""What every benchmark shares: interleaved timing, tables and targets."""

import statistics
import time


def interleave(contenders, rounds):
    """Run each `name: function` once per round, in turn, so that all meet the same machine noise.

    Each function returns its own figure. Returns the median figure per name.
    """
    figures = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return {name: statistics.median(values) for name, values in figures.items()}


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def megabytes(process):
    """A psutil process's own memory. Mapped files are left out: their eviction would hide a leak."""
    memory = process.memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 1e6


def table(title, header, rows):
    """Print a Markdown table."""
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(_cell(value) for value in row) + " |")
    print(flush=True)


def target(claim, value, *, at_least=None, at_most=None):
    """Print one measured figure beside its target."""
    met = value >= at_least if at_most is None else value <= at_most
    bound = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"- {claim}: {_cell(value)} (target: {bound}; {'met' if met else 'MISSED'})", flush=True)


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
