"""Delivers one journal to one plugin, and records its progress. Runs in the helper."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from time import monotonic, sleep
from typing import Any

from .._journal.delivery import Delivery
from .._journal.file import lost_at_the_end
from .._journal.format import Record
from .._journal.playback import Playback
from .._journal.reader import JournalReader
from .._loading.references import find_factory
from .._values.errors import ConfigError, JournalError, describe
from .._values.logging import WarnOnce, get_logger
from .charts import Charts
from .link import POLL_SECONDS, Link
from .outbox import Outbox
from .past import Past
from .repeats import Diverged

# A flush comes after this many values or seconds. That bounds what is sent twice after a crash.
FLUSH_VALUES = 1_000
FLUSH_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 5.0
_PROGRESS = "begun", "lines", "open_epoch", "diverged", "done"

log = get_logger("trainhooks")


class Courier:
    """`deliver` passes on the events. `finish` then waits for the uploads that travel beside them."""

    def __init__(self, link: Link, threads: Executor, journal: str, delivery: Delivery) -> None:
        self._link = link
        self._threads = threads
        self._journal = journal
        self._delivery = delivery
        self._is_own = journal == link.orders["journal"]  # or else it is an earlier run's
        self._uploaders: list[Future[None]] = []
        self._is_read = threading.Event()
        self._warn_once = WarnOnce(log)
        self._saving = threading.Lock()
        self._line = delivery.lines
        self._open_epoch = delivery.open_epoch
        self._unflushed = 0
        self._flushed_at = monotonic()

    def deliver(self) -> None:
        try:
            while not self._attempt():
                with self._saving:
                    self._delivery.diverged = True
                    self._delivery.lines = 0
                    self._delivery.open_epoch = 0
                    self._delivery.uploads = {}
        finally:
            self._is_read.set()

    def finish(self) -> None:
        for uploader in self._uploaders:
            uploader.result()
        self._delivery.lines = self._line
        self._delivery.done = True
        self._save()

    def _attempt(self) -> bool:
        """False if the run has left the tracker's points, and must be delivered anew."""
        with JournalReader(self._journal, audience=self._delivery.plugin) as reader:
            last = reader.read_start()
            playback, past = self._start(last)
            for skipped in reader.skip_to(self._delivery.lines):
                playback.run.total_iterations = skipped["total_iterations"] or playback.run.total_iterations
            if self._open_epoch:
                self._play(playback, {**last, "event": "epoch_start", "epoch": self._open_epoch})
            try:
                for last in self._follow(reader):
                    record = past.sift(last) if past else last
                    if record:
                        self._play(playback, record)
                    if last["event"] == "run_end":
                        break
                    self._line = reader.line
                    if last["event"] in ("epoch_start", "epoch_end"):
                        self._open_epoch = last["epoch"] if last["event"] == "epoch_start" else 0
                    self._flush_if_due()
            except Diverged:
                assert past
                self._persist(playback.end, past.abandoned_end())
                return False
        self._flush()
        self._persist(playback.end, last)
        if reader.damage:
            log.warning(f"what was damaged is left out: {reader.damage}")
        if last["event"] != "run_end" and (lost := lost_at_the_end(self._journal)):
            raise JournalError(f"the journal lacks {lost:,} events")
        self._line = reader.line
        return True

    def _start(self, start: Record) -> tuple[Playback, Past | None]:
        delivery = self._delivery
        orders = self._link.orders
        own_options = {name: value for name, value in delivery.options.items() if name in orders["options"]}
        plugin = find_factory(orders["plugin"])(**orders["options"] | own_options)
        self._plugin = plugin
        self._line = delivery.lines
        self._open_epoch = delivery.open_epoch
        self._known_charts = len(delivery.charts)
        past = None
        if isinstance(plugin, Charts):
            past = Past(self._journal, delivery, plugin.rewind, rewrites=plugin.rewrites)
            plugin._follow(past)
        delivery.begun = True
        self._save()
        playback = self._playback_of(start)
        self._play(playback, start)
        self._link.tell("working")
        if isinstance(plugin, Charts) and past:
            self._uploaders += (
                self._threads.submit(self._keep_sending, box) for box in plugin._slow_outboxes
            )
            if past.prepare(plugin.axis):
                self._catch_up(plugin, past)
        return playback, past

    def _catch_up(self, charts: Charts, past: Past) -> None:
        charts.is_catching_up = True
        # What the run logs before its first batch replaces its parent's last points, so wait for all of that.
        while self._is_growing() and not any(past.own.records(past.own.iteration + 1)):
            self._wait()
        playbacks: dict[str, Playback] = {}
        for run, record in past.surviving_line():
            if run.id not in playbacks:
                playbacks[run.id] = self._playback_of(run.start)
            self._play(playbacks[run.id], record)
            self._flush_if_due()
        charts.is_catching_up = False

    def _playback_of(self, start: Record) -> Playback:
        return Playback(start, {self._delivery.plugin: self._plugin}, strict=True)

    def _follow(self, reader: JournalReader) -> Iterator[Record]:
        while True:
            growing = self._is_growing()
            reader.reopen_if_replaced()
            yield from reader.skipping_damage(growing=growing)
            if not growing:
                return
            self._wait()

    def _is_growing(self) -> bool:
        return self._is_own and not self._link.writing_is_over.is_set()

    def _wait(self) -> None:
        self._flush_if_due()
        self._link.writing_is_over.wait(POLL_SECONDS)

    def _play(self, playback: Playback, record: Record) -> None:
        self._persist(playback.play, record)
        self._unflushed += len(record.get("metrics") or record.get("params") or ())

    def _flush_if_due(self) -> None:
        if self._unflushed >= FLUSH_VALUES or monotonic() - self._flushed_at >= FLUSH_SECONDS:
            self._flush()

    def _flush(self) -> None:
        if len(self._delivery.charts) > self._known_charts:  # a name must be on disk before it is on a chart
            self._known_charts = len(self._delivery.charts)
            self._save()
        flush = getattr(self._plugin, "flush", lambda: None)
        if self._persist(flush) is not False and self._line > self._delivery.lines:
            self._delivery.lines = self._line
            self._delivery.open_epoch = self._open_epoch
            self._save()
        self._unflushed = 0
        self._flushed_at = monotonic()

    def _keep_sending(self, outbox: Outbox) -> None:
        while not (self._is_read.wait(POLL_SECONDS) and outbox.is_empty):
            if not outbox.is_empty:
                self._persist(outbox.flush)
                self._save()

    def _persist(self, call: Callable[..., object], *arguments: Any) -> object:
        """Repeat a call until it returns or, once the run is over, has failed for the deadline."""
        link = self._link
        limit = math.inf
        pause = 0.0
        while True:
            try:
                result = call(*arguments)
            except ConfigError:
                raise
            except Exception as error:
                link.tell("failing", describe(error))
                pause = min(2 * pause or 0.25, _LONGEST_PAUSE_SECONDS)
                if not link.writing_is_over.wait(pause):
                    continue
                limit = min(limit, monotonic() + link.orders["deadline"])
                if monotonic() >= limit:
                    raise
                sleep(min(pause, 1.0))
            else:
                if pause:
                    link.tell("working")
                return result

    def _save(self) -> None:
        with self._saving:
            try:
                self._delivery.save(self._journal)
            except OSError as error:
                self._warn_once(f"progress cannot be saved, so a resume will repeat: {error.strerror}")
            if self._is_own:
                self._link.tell("delivered", {name: getattr(self._delivery, name) for name in _PROGRESS})
