"""The helper process: delivers what a job's earlier runs left, and then its own run."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from .._journal.delivery import Delivery
from .._journal.lineage import Entry
from .._values.errors import ConfigError, JournalError, describe
from .._values.logging import get_logger
from .courier import Courier
from .link import Link
from .past import runs_of_job

log = get_logger("trainhooks")


class Worker:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._threads = ThreadPoolExecutor(1024)  # each is made only when it is needed
        self._endings: list[Future[bool]] = []

    def work(self) -> None:
        link = self._link
        journal = link.orders["journal"]
        if not link.claims.take(journal):
            raise ConfigError("another helper is still delivering this journal: try again later")
        try:
            delivery = Delivery.find(journal) or Delivery(**link.orders["delivery"])
            for run, left in runs_of_job(journal, delivery).items():
                if run.path == journal:
                    break
                if not left.done:
                    link.tell("working")  # the start of training must not wait for this
                    self._take_over(run)
            courier = Courier(link, self._threads, journal, delivery)
            if not delivery.done:
                courier.deliver()
            courier.finish()
            for ending in self._endings:
                ending.result()
        finally:
            link.claims.release(journal)

    def _take_over(self, run: Entry) -> None:
        if not self._link.claims.take_over(run):
            return
        delivery = Delivery.find(run.path)  # the helper before may have come further
        if delivery is None or delivery.done:
            self._link.claims.release(run.path)
            return
        log.info("delivering what an earlier run left", journal=run.path)
        courier = Courier(self._link, self._threads, run.path, delivery)
        is_read = _try_for_earlier(courier.deliver, delivery)
        ending = self._threads.submit(lambda: is_read and _try_for_earlier(courier.finish, delivery))
        ending.add_done_callback(lambda _: self._link.claims.release(run.path))
        self._endings.append(ending)


def _try_for_earlier(step: Callable[[], None], delivery: Delivery) -> bool:
    """An earlier run's fault must not keep this one out of the tracker."""
    try:
        step()
    except Exception as error:
        log.warning(
            f"an earlier run is not all delivered ({_cause(error)}). To try again:\n{delivery.command}"
        )
        return False
    return True


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, ConfigError | JournalError) else describe(error)


def main() -> None:
    link = Link()
    # A scheduler sends these to every process of a job. They have been blocked since this one began.
    for number in link.orders["signals"]:
        signal.signal(number, lambda number, frame: None)
    if link.orders["signals"]:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, link.orders["signals"])
    logger = logging.getLogger("trainhooks")
    logger.addHandler(link)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        Worker(link).work()
    except Exception as error:
        link.tell("refused", _cause(error))
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(0)  # a tracker's threads and exit handlers could wait for minutes


if __name__ == "__main__":
    main()
