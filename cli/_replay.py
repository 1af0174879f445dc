"""`trainhooks replay`."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from trainhooks import ConfigError, JournalError, Relay, redact
from trainhooks._journal.lineage import Lineage
from trainhooks._journal.replay import feed
from trainhooks._journal.scan import NO_LIMIT, Scan
from trainhooks._loading.references import find_factory
from trainhooks._relay.delivery import Delivery
from trainhooks._values.errors import describe
from trainhooks._values.options import check_options, option_from_text

from ._terminal import journals_argument, printable, warn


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
    parts = _surviving(journals) if surviving else [(path, NO_LIMIT, {}) for path in journals]
    with _showing_logs(), _Bars() as bars:
        plugins = {name: _build(name, texts, resume) for name, texts in _sort(settings, names).items()}
        for name, plugin in plugins.items():
            if isinstance(plugin, Relay):
                plugin._on_progress = functools.partial(bars.show, f"delivering to {name}")
        for path, until, identity in parts:
            if resume:
                plugins[names[0]]._resume(str(path))
                continue
            _point_to_resume(str(path), names)
            advance = functools.partial(bars.show, path.name, total=path.stat().st_size)
            stats = feed(path, plugins, advance, until=until, identity=identity)
            failures += sum(one.failures for one in stats.values())
    if failures:
        raise click.ClickException(f"plugins failed {failures:,} time{'s' * (failures > 1)}")
    if resume and (lost := _lost(journals[0])):
        raise click.ClickException(
            f"what the journal holds is delivered, but it lost {lost:,} events to a full disk"
        )
    count = len(parts)
    click.echo("Everything is delivered." if resume else f"Replayed {count} journal{'s' * (count > 1)}.")


def _surviving(journals: list[Path]) -> list[tuple[Path, int, dict[str, Any]]]:
    """Each journal on a job's line, how far it counts, and what makes its run a part of that job."""
    lineage, parts = Lineage(journals), []
    for job in lineage.jobs():
        for run, until in job.line:
            parent = lineage.parent_of(run)
            identity = {"job_id": job.line[0].entry.id, "name": job.name, "parent_id": parent and parent.id}
            parts.append((Path(run.path), until, identity))
    return parts


def _lost(journal: Path) -> int:
    scan = Scan(str(journal))
    collections.deque(scan, maxlen=0)
    return scan.lost


def _point_to_resume(journal: str, names: tuple[str, ...]) -> None:
    with contextlib.suppress(JournalError):
        delivery = Delivery.load(journal)
        if delivery.plugin in names and not delivery.done:
            warn(f"this sends the whole journal anew. To finish its delivery instead: {delivery.command}")


def _sort(settings: tuple[str, ...], names: tuple[str, ...]) -> dict[str, dict[str, str]]:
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
            hint = f"say which plugin {key!r} is for, as in {names[0]}.{key}=..., and name it with --plugin"
            raise click.BadParameter(printable(hint), param_hint="--option")
        texts[name][key] = text
    return texts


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
            self._label, self._bar, self._done = label, self.enter_context(bar), 0
        self._bar.update(done - self._done)
        self._done = done


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message, _, traceback = record.getMessage().partition("\nTraceback (most recent call last):")
        lines = [*message.split("\n"), *traceback.splitlines()[-1:]]
        click.echo("\n".join(map(printable, lines)), err=True)


@contextlib.contextmanager
def _showing_logs() -> Iterator[None]:
    logger, handler = logging.getLogger("trainhooks"), _Lines()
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
