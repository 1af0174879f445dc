"""What the commands that read journals share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import click

from trainhooks import JournalError
from trainhooks._journal.format import SeriesKey
from trainhooks._journal.lineage import Job, Lineage, journals_in
from trainhooks.support import suggest

from ._terminal import printable, warn


def is_chosen(key: SeriesKey, patterns: Sequence[str]) -> bool:
    names = key[1], f"{key[0]}/{key[1]}"
    return not patterns or any(name == one or fnmatchcase(name, one) for one in patterns for name in names)


def check_patterns(patterns: Sequence[str], labels: dict[SeriesKey, str], option: str = "--metric") -> None:
    for pattern in patterns:
        if not any(is_chosen(key, [pattern]) for key in labels):
            hint = suggest(pattern, list(labels.values())[:100])
            raise click.BadParameter(printable(f"no metric matches {pattern!r}. {hint}"), param_hint=option)


def jobs_in(journals: Iterable[Path]) -> list[Job]:
    """The jobs in these files. One that is no journal, such as a data set, is left out with a warning."""
    readable = []
    for path in journals:
        try:
            readable += [run.path for run in Lineage([path]).runs.values()]
        except JournalError as error:
            warn(f"a file is left out: {error}")
    jobs = Lineage(readable).jobs()
    if not jobs:
        raise click.ClickException("there are no runs in these journals")
    return jobs


def differing_params(params: Sequence[Mapping[str, object]]) -> list[str]:
    """The names that do not have the same value in all these jobs."""
    names = dict.fromkeys(name for one in params for name in one)
    return [name for name in names if len({repr(one.get(name, ...)) for one in params}) > 1]


def _expand(context: click.Context, parameter: click.Parameter, paths: tuple[Path, ...]) -> list[Path]:
    files = []
    for path in paths:
        found = journals_in(path)
        if not found:
            hint = f"try {path / 'journals'}" if (path / "journals").is_dir() else "check the path"
            raise click.BadParameter(printable(f"there is no .jsonl file in {path}: {hint}"))
        files += found
    return files


journals_argument = click.argument(
    "journals", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path), callback=_expand
)
metric_option = click.option(
    "-m",
    "--metric",
    "patterns",
    multiple=True,
    metavar="PATTERN",
    help="Only these metrics, such as loss or 'val/*'. May be repeated.",
)
