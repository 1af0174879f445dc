"""What the commands share: their arguments, and output in which a journal's text stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click


def printable(text: str) -> str:
    """`text` with escape sequences, line breaks and other control characters spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def echo_table(rows: Iterable[Sequence[str]], indent: str = "  ") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    # One long cell must not push every other row off the screen.
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def warn(message: str) -> None:
    click.echo(f"Warning: {printable(message)}", err=True)


def when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def options_by_plugin(settings: Iterable[str], names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Each plugin's options, as typed."""
    texts: dict[str, dict[str, str]] = {name: {} for name in names}
    for setting in settings:
        target, equals, text = setting.partition("=")
        name, _, key = target.rpartition(".")
        if not equals or not key:
            raise click.BadParameter("write KEY=VALUE", param_hint="--option")
        if not name and len(names) == 1:
            name = names[0]
        if name not in texts:
            example = name or next(iter(names), "NAME")
            hint = f"say which plugin {key!r} is for, as in {example}.{key}=..., and name it with --plugin"
            raise click.BadParameter(printable(hint), param_hint="--option")
        texts[name][key] = text
    return texts
