"""What the commands share: their journal argument, and output in which a journal's text stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

import click


def printable(text: str) -> str:
    """`text` with escape sequences, line breaks and other control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def echo_table(rows: Iterable[Sequence[str]], indent: str = "  ") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    # One long cell must not push every other row off the screen.
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def warn(message: str) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)


def _expand(context: click.Context, parameter: click.Parameter, paths: tuple[Path, ...]) -> list[Path]:
    files = []
    for path in paths:
        found = sorted(path.glob("*.jsonl")) if path.is_dir() else [path]
        if not found:
            hint = f"try {path / 'journals'}" if (path / "journals").is_dir() else "check the path"
            raise click.BadParameter(printable(f"there is no .jsonl file in {path}: {hint}"))
        files += found
    return files


journals_argument = click.argument(
    "journals", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path), callback=_expand
)
