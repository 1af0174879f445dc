"""Gathers the commands, and turns a user's mistake into one line and an exit code."""

from __future__ import annotations

import io
import pkgutil
import sys
from typing import Any

import click

from trainhooks import ConfigError, JournalError, redact

from ._terminal import printable

_COMMANDS = ["compare", "plot", "plugins", "replay", "run", "show"]


class _App(click.Group):
    """Imports only the command that is asked for, since a script waits for `run` to start."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for name in [cmd_name] if cmd_name in _COMMANDS else _COMMANDS:  # click suggests among those it has
            self.add_command(pkgutil.resolve_name(f"{__package__}._{name}:{name}"))
        return super().get_command(ctx, cmd_name)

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
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="trainhooks", message="%(prog)s %(version)s")
def app() -> None:
    """Run a script with plugins, list them, and read, compare, plot and replay the journals of runs."""
