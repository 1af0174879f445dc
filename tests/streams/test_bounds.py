"""However many sources and virtual ranks there are, threads and open pieces stay within one bound."""

import sqlite3
import threading
from contextlib import closing
from itertools import islice

import pyarrow as pa

from trainhooks.streams import Piece, Source, SourcePlugin, StreamOptions, _pieces, _threads, mix


class Watched(Piece):
    """Like a database's connection, it fails on another thread than the one that opened it."""

    def __init__(self, first, opened):
        self.first = first
        self.opened = opened

    def tables(self):
        with closing(sqlite3.connect(":memory:")) as database:
            self.opened.add(database)
            try:
                for first in range(self.first, self.first + 40, 8):
                    database.execute("SELECT 1")
                    yield pa.table({"id": range(first, first + 8)})
            finally:
                self.opened.discard(database)


def rows_of_a_large_mix():
    plugin, opened, rows, peaks = SourcePlugin(), set(), [], []
    streams = [
        plugin.stream(
            Source([Watched(1000 * at + 40 * piece, opened) for piece in range(4)], str(at)),
            StreamOptions(shuffle=at % 2 == 0, shuffle_window=6 if at % 2 == 0 else None),
        )
        for at in range(12)
    ]
    for batch in islice(mix(streams).to_torch(batch_size=48, virtual_ranks=2), 20):
        rows += batch["id"].tolist()
        threads = [one for one in threading.enumerate() if one.name.startswith(_threads.THREAD_NAME)]
        peaks.append((len(threads), len(opened)))
    assert not opened
    return rows, *map(max, zip(*peaks, strict=True))


def test_a_small_pool_gives_the_same_rows(monkeypatch, caplog):
    rows, threads, opened = rows_of_a_large_mix()
    assert threads <= _threads.MOST_THREADS
    assert opened > 20
    monkeypatch.setattr(_threads, "_free_threads", threading.Semaphore(3))
    monkeypatch.setattr(_pieces, "_free_places", threading.Semaphore(5))
    monkeypatch.setattr(_pieces, "CLOSED_PIECE_BYTES", 100)
    same, threads, opened = rows_of_a_large_mix()
    assert same == rows
    assert threads <= 3
    assert opened <= 5 + 3  # each thread may be reading one more
    assert "some are read several times" in caplog.text
