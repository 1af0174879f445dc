"""`trainhooks replay`."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from trainhooks import ConfigError, JournalError, Relay, redact
from trainhooks._journal.delivery import Delivery
from trainhooks._journal.lineage import Lineage
from trainhooks._journal.reader import JournalReader
from trainhooks._journal.replay import feed
from trainhooks._journal.scan import Scan
from trainhooks._loading.references import find_factory
from trainhooks._values.errors import describe
from trainhooks._values.options import check_options, option_from_text

from ._journals import journals_argument
from ._terminal import options_by_plugin, printable, warn

# How to open a journal, and the fields of its first line to replace.
_Part = tuple[Callable[[], JournalReader], dict[str, Any]]


@click.command()
@journals_argument
@click.option(
    "-p",
    "--plugin",
    "names",
    multiple=True,
    required=True,
    metavar="NAME",
    help="An installed plugin's name, or module:Class. May be repeated.",
)
@click.option(
    "-o",
    "--option",
    "settings",
    multiple=True,
    metavar="[NAME.]KEY=VALUE",
    help="An option for a plugin. VALUE is JSON, or else text. May be repeated.",
)
@click.option("--resume", is_flag=True, help="Deliver only what the journal's relay has left undelivered.")
@click.option("--surviving-line", "surviving", is_flag=True, help="Leave out what a resume has superseded.")
def replay(
    journals: list[Path], names: tuple[str, ...], settings: tuple[str, ...], resume: bool, surviving: bool
) -> None:
    """Feed journals to plugins, which see what they would have seen live.

    JOURNALS are .jsonl files, or folders of them. They are replayed in order, to the same plugins.
    """
    if len(set(names)) < len(names):
        raise click.BadParameter("a plugin is named twice: remove one", param_hint="--plugin")
    if resume and (len(names) > 1 or len(journals) > 1):
        raise click.UsageError(
            "--resume takes one journal and one plugin: `trainhooks show` prints the command"
        )
    if resume and surviving:
        raise click.UsageError("--resume finishes one journal as it is: leave out --surviving-line")
    if any(":" in name for name in names):
        sys.path.append(os.getcwd())
    failures = 0
    parts = _surviving(journals) if surviving else _each_run_once(journals)
    with _showing_logs(), _Bars() as bars:
        plugins = {
            name: _build(name, texts, resume) for name, texts in options_by_plugin(settings, names).items()
        }
        for name, plugin in plugins.items():
            if isinstance(plugin, Relay):
                plugin._on_progress = functools.partial(bars.show, f"delivering to {name}")
        if resume:
            plugins[names[0]]._resume(str(journals[0]))
        for open_reader, identity in () if resume else parts:
            reader = open_reader()
            delivery = Delivery.find(reader.path)
            if delivery and delivery.plugin in names and not delivery.done:
                warn(f"this sends the whole journal anew. To finish its delivery instead: {delivery.command}")
            path = Path(reader.path)
            advance = functools.partial(bars.show, path.name, total=path.stat().st_size)
            failures += sum(stats.failures for stats in feed(plugins, reader, advance, identity).values())
    if failures:
        raise click.ClickException(f"plugins failed {failures:,} time{'s' * (failures > 1)}")
    if resume and (lost := Scan(JournalReader(journals[0])).finish().lost):
        raise click.ClickException(
            f"what the journal holds is delivered, but it lost {lost:,} events to a full disk"
        )
    count = len(parts)
    click.echo("Everything is delivered." if resume else f"Replayed {count} journal{'s' * (count > 1)}.")


def _surviving(journals: list[Path]) -> list[_Part]:
    """Each journal on a job's line, as far as it counts."""
    parts: list[_Part] = []
    for job in Lineage(journals).jobs():
        for segment in job.line:
            parent = segment.entry.parent
            identity = {"job_id": job.line[0].entry.id, "name": job.name, "parent_id": parent and parent.id}
            parts.append((segment.open, identity))
    return parts


def _each_run_once(journals: list[Path]) -> list[_Part]:
    """Each plugin has its own journal of a run, and several may lie in one folder."""
    first_of_run: dict[object, Path] = {}
    parts: list[_Part] = []
    for path in journals:
        with JournalReader(path) as reader:
            start = reader.read()
        if not start or first_of_run.setdefault((start["id"], start["rank"]), path) == path:
            parts.append((functools.partial(JournalReader, path), {}))
    return parts


def _build(name: str, texts: dict[str, str], resume: bool) -> Any:
    factory = find_factory(name)
    options = {key: option_from_text(factory, key, text) for key, text in texts.items()}
    check_options(f"plugin {name!r}", factory, options)
    if resume and not (isinstance(factory, type) and issubclass(factory, Relay)):
        return Relay(name, options)
    return factory(**options)


class _Bars(contextlib.ExitStack):
    """One progress bar after another, on a terminal."""

    _label: str | None = None

    def show(self, label: str, done: int, total: int) -> None:
        if label != self._label:
            self.close()
            bar = click.progressbar(
                range(max(total, 1)), label=printable(label), file=sys.stderr, hidden=not sys.stderr.isatty()
            )
            self._label = label
            self._bar = self.enter_context(bar)
        self._bar.update(done - self._bar.pos)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message, _, traceback = record.getMessage().partition("\nTraceback (most recent call last):")
        lines = [*message.split("\n"), *traceback.splitlines()[-1:]]
        click.echo("\n".join(map(printable, lines)), err=True)


@contextlib.contextmanager
def _showing_logs() -> Iterator[None]:
    logger = logging.getLogger("trainhooks")
    handler = _Lines()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    except (ConfigError, JournalError, OSError, click.ClickException):
        raise
    except Exception as error:  # a plugin's own
        raise click.ClickException(printable(redact(describe(error)))) from None
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
