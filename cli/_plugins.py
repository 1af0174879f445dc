"""`trainhooks plugins`."""

from __future__ import annotations

import contextlib
import inspect
import json
import sys
from importlib.metadata import EntryPoint
from typing import Any

import click

from trainhooks import ConfigError, redact
from trainhooks._journal.format import encode_param
from trainhooks._loading.discovery import Installed, MissingExtra, load
from trainhooks._loading.registry import HOOK_ARGUMENTS, hooks_of, register
from trainhooks._values.options import options_of
from trainhooks._values.params import flatten_params
from trainhooks.support import describe

from ._terminal import echo_table, printable


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def plugins(as_json: bool) -> None:
    """List the installed plugins.

    Imports each one, to show its package, version, hooks and options, and what keeps it from working.
    """
    claims = Installed().claims
    with contextlib.redirect_stdout(sys.stderr):  # a plugin may print as it is imported
        found = [_examine(entry, len(claims[name])) for name in sorted(claims) for entry in claims[name]]
    if as_json:
        click.echo(json.dumps(encode_param(found), indent=2))
        return
    for plugin in found:
        click.echo(click.style(printable(plugin["name"]), bold=True), nl=False)
        click.echo(printable(f"  ({plugin['package']} {plugin['version']})  {plugin['summary']}".rstrip()))
        options = [
            name + (" (required)" if option["required"] else f"={json.dumps(option['default'])}")
            for name, option in plugin["options"].items()
        ]
        rows = [
            ("hooks", ", ".join(plugin["hooks"])),
            ("options", ", ".join(options)),
            ("missing" if plugin["missing_extra"] else "error", plugin["error"]),
        ]
        echo_table(row for row in rows if row[1])
        click.echo()


def _examine(entry: EntryPoint, claimants: int) -> dict[str, Any]:
    plugin: dict[str, Any] = {
        "name": entry.name,
        "package": entry.dist.name if entry.dist else None,
        "version": entry.dist.version if entry.dist else None,
        "summary": "",
        "hooks": [],
        "options": {},
        "missing_extra": None,
        "error": "another package claims this name too: uninstall one" if claimants > 1 else None,
    }
    try:
        factory = load(entry)
        plugin["summary"] = (inspect.getdoc(factory) or "").partition("\n")[0]
        plugin["options"] = {name: _option(parameter) for name, parameter in options_of(factory).items()}
        try:
            instance = factory()
        except Exception as error:
            # Most often it just needs options. A class shows its hooks all the same.
            plugin["hooks"] = [hook for hook in HOOK_ARGUMENTS if hasattr(factory, hook)]
            if isinstance(error.__cause__, MissingExtra):
                raise
        else:
            implemented = hooks_of(entry.name, instance, register({}))
            plugin["hooks"] = [hook for hook in HOOK_ARGUMENTS if hook in implemented]
    except (Exception, SystemExit) as error:
        plugin["missing_extra"] = str(error.__cause__) if isinstance(error.__cause__, MissingExtra) else None
        plugin["error"] = redact(str(error) if isinstance(error, ConfigError) else describe(error))
    return plugin


def _option(parameter: inspect.Parameter) -> dict[str, Any]:
    if parameter.default is parameter.empty:
        return {"required": True, "default": None}
    # As a param, the default comes out as plain data with secrets masked.
    flat = flatten_params({parameter.name: parameter.default})
    nested = {name.partition("/")[2]: value for name, value in flat.items()}
    return {"required": False, "default": flat.get(parameter.name, nested)}
