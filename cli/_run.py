"""`trainhooks run`."""

from __future__ import annotations

import os
from importlib.metadata import entry_points
from typing import Any

import click

from trainhooks import ConfigError, Hooks
from trainhooks._loading.command import VARIABLE, Command
from trainhooks._loading.discovery import load
from trainhooks._loading.references import find_factory
from trainhooks._values.options import option_from_text
from trainhooks.support import check_options, suggest

from ._terminal import options_by_plugin, warn


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-p", "--plugin", "names", multiple=True, metavar="NAME", help="A plugin. May be repeated.")
@click.option(
    "-o", "--option", "settings", multiple=True, metavar="NAME.KEY=VALUE", help="An option of a plugin."
)
@click.option(
    "-c", "--config", type=click.Path(resolve_path=True), help="A TOML file of plugins and options."
)
@click.option(
    "--checkpoints",
    type=click.Path(file_okay=False, writable=True, resolve_path=True),
    metavar="FOLDER",
    help="Save here every 15 minutes, and on SIGTERM or SIGUSR1. The same command again goes on from there.",
)
@click.argument("arguments", nargs=-1, required=True, metavar="-- COMMAND...")
def run(
    names: tuple[str, ...],
    settings: tuple[str, ...],
    config: str | None,
    checkpoints: str | None,
    arguments: tuple[str, ...],
) -> None:
    """Run a training script as it is, with plugins.

    Every Lightning or transformers trainer, and every Ignite or MONAI engine, that COMMAND makes gets them.
    """
    from trainhooks.unedited._supervisor import exit_like, hold_signals, supervise

    hold_signals()
    os.environ.pop(VARIABLE, None)  # of an outer `trainhooks run`
    command = Command(list(names), {}, config, checkpoints)
    for name, texts in options_by_plugin(settings, command.settings()["plugins"]).items():
        if texts:  # each search for a plugin reads all packages' entry points
            factory = find_factory(name)
            command.options[name] = {key: option_from_text(factory, key, text) for key, text in texts.items()}
    hooks_arguments = command.settings()
    trainers = _find_trainers(hooks_arguments.pop("attach"))
    Hooks(**hooks_arguments)  # raises now what it would raise in the script
    if checkpoints:
        os.makedirs(checkpoints, exist_ok=True)
    status, was_attached = supervise(arguments, command._replace(trainers=trainers))
    if not was_attached:
        frameworks = ", ".join(sorted({name for _, name, _ in trainers.values()}))
        warn(
            f"no plugin was attached: the command ran no Hooks, and no trainer of {frameworks}. "
            "A loop of your own needs hooks.loop()"
        )
    exit_like(status)


def _find_trainers(tables: dict[str, Any]) -> dict[str, list[str]]:
    """The installed adapters, in the form of `Command.trainers`. Checks their tables in the config."""
    entries = entry_points(group="trainhooks.adapters")
    for name in tables.keys() - entries.names:
        raise ConfigError(f"[attach.{name}] names no installed adapter. {suggest(name, entries.names)}")
    trainers = {}
    for entry in entries:
        framework: Any = load(entry)
        check_options(f"[attach.{entry.name}]", framework, tables.get(entry.name, {}))
        for reference in framework.trainers:
            module, _, trainer = reference.partition(":")
            trainers[module] = [trainer, entry.name, entry.value]
    return trainers
