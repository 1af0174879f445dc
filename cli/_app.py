"""Gathers the commands, and turns a user's mistake into one line and an exit code."""

from __future__ import annotations

import io
import sys
from typing import Any

import click

from trainhooks import ConfigError, JournalError, redact

from ._compare import compare
from ._plot import plot
from ._plugins import plugins
from ._replay import replay
from ._run import run
from ._show import show
from ._terminal import printable


class _App(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click ends quietly on this one
            raise
        except (ConfigError, JournalError, OSError) as error:
            raise click.ClickException(printable(redact(str(error)))) from None


@click.group(
    cls=_App,
    commands=[run, plugins, show, compare, plot, replay],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="trainhooks", message="%(prog)s %(version)s")
def app() -> None:
    """Run a script with plugins, list them, and read, compare, plot and replay the journals of runs."""
