"""The cache on disk, and what a read costs of the Hub's quota."""

import errno
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

from tests.plugins.huggingface.test_hub import CARD, SHARDS
from tests.streams.data import ids_of, numbered, parquet_bytes, read, rows_of
from trainhooks import ConfigError
from trainhooks.plugins.huggingface._formats import parquet
from trainhooks.plugins.huggingface._io import cache, http

pytestmark = pytest.mark.slow

ALL = list(range(4000))
FILES = {
    "parquet": parquet_bytes(numbered(0, 4000), row_group_size=200, compression="none"),
    "jsonl": b"".join(b'{"id": %d, "text": "some words"}\n' % number for number in ALL),
}
KILLED = """
import os, pathlib, sys
from trainhooks.plugins.huggingface._io.cache import Cache
pathlib.Path.replace = lambda *paths: os._exit(9)
Cache(sys.argv[1], 1000).once("ab", lambda: b"lost" * 200)
"""


@pytest.fixture
def folder(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "BLOCK_BYTES", 4096)
    for kind, content in FILES.items():
        hub.repos[f"org/{kind}"] = {f"train.{kind}": content}
    return tmp_path / "cache"


def entries(folder):
    return sorted(folder.glob("*/entries/*/*"))


@pytest.mark.parametrize("kind", FILES)
def test_later_passes_and_other_processes_read_from_disk(hub, folder, kind):
    assert ids_of(read(f"org/{kind}", cache=folder)) == ALL
    hub.requests.clear()
    assert sorted(ids_of(read(f"org/{kind}", cache=str(folder), shuffle=True))) == ALL
    assert len(hub.requests) == 1  # for the commit


def test_ranks_fetch_each_byte_once_between_them(hub, folder):
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(lambda _: ids_of(read("org/jsonl", cache=folder)), range(4))) == [ALL] * 4
    assert hub.sent.total() == len(FILES["jsonl"])


def test_a_limit_holds_and_what_fits_serves_each_pass(hub, folder, caplog):
    size = len(FILES["jsonl"])
    list(read("org/parquet", cache=folder))
    for path in entries(folder):
        os.utime(path, (0, 0))
    (folder / "mine.txt").write_text("not the cache's")
    stream = read("org/jsonl", cache=folder, cache_limit=size // 2)
    assert ids_of(stream) == ALL
    hub.sent.clear()
    assert ids_of(stream) == ALL
    assert hub.sent.total() < 0.6 * size
    assert sum(path.stat().st_size for path in entries(folder)) <= size // 2
    assert "limit" in caplog.text
    assert (folder / "mine.txt").exists()


def test_damaged_entries_are_fetched_again(folder):
    list(read("org/parquet", cache=folder))
    for at, path in enumerate(entries(folder)):
        content = path.read_bytes()
        path.write_bytes([b"", content[:-1], bytes(len(content))][at % 3])
    assert ids_of(read("org/parquet", cache=folder)) == ALL


def test_a_kill_in_mid_write_leaves_no_entry_lock_or_debt(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == 9
    assert cache.Cache(tmp_path, 1000).once("ab", lambda: b"kept" * 200) == b"kept" * 200
    assert cache.Cache(tmp_path, 1000).once("ab", bytes) == b"kept" * 200


def test_a_full_disk_costs_only_the_cache(folder, monkeypatch, caplog):
    def full(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert ids_of(read("org/jsonl", cache=folder)) == ALL
    assert caplog.text.count("No space left") == 1
    assert entries(folder) == list(folder.glob("*/draft")) == []


def test_a_file_that_changed_on_a_server_is_not_read_from_the_cache(write, web, tmp_path):
    for number in (1, 2):
        write({"a.csv": f"id\n{number}\n"})
        assert ids_of(read(f"{web}/a.csv", cache=tmp_path / "cache")) == [number]


@pytest.mark.parametrize("options", [{"cache": True}, {"cache": "s3://bucket"}, {"cache_limit": 5}])
def test_bad_options(options):
    with pytest.raises(ConfigError, match="cache"):
        read("a.csv", **options)


def test_a_file_costs_one_request_and_another_rank_none(hub):
    hub.repos["org/many"] = {f"{at:02}.parquet": parquet_bytes(numbered(at, at + 1)) for at in range(60)}
    assert len(read("org/many", batch_size=1)) == 60
    assert len(hub.requests) <= 60 + 12
    hub.requests.clear()
    assert len(read("org/many", batch_size=1)) == 60
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    ("source", "options"), [("org/data", {"config": "text"}), ("hf://datasets/org/data/data/*-2.parquet", {})]
)
def test_ranks_share_a_card_and_a_glob_until_the_next_commit(hub, source, options):
    hub.repos["org/data"] = {**SHARDS, "README.md": CARD}
    read(source, **options)
    hub.requests.clear()
    stream = read(source, **options)
    assert len(hub.requests) == 1
    assert ids_of(stream) == list(range(100, 150))
    hub.repos["org/data"]["data/train-2.parquet"] = parquet_bytes(numbered(7, 8))
    assert ids_of(read(source, **options)) == [7]


def test_a_pass_fetches_a_large_footer_once(hub, monkeypatch):
    monkeypatch.setattr(parquet, "KEPT_FOOTER_BYTES", 0)
    numbers = random.Random(0)
    table = pa.table({f"c{at}": [numbers.random() for _ in range(1000)] for at in range(60)})
    hub.repos["org/wide"] = {"train.parquet": (content := parquet_bytes(table, row_group_size=50))}
    assert sum(map(len, read("org/wide", shuffle=True))) == 1000
    assert hub.sent.total() <= 1.1 * len(content)


@pytest.mark.parametrize("source", ["id", "url", "cached url"])
def test_a_pass_fetches_the_end_of_a_small_file_once(hub, tmp_path, source):
    numbers = random.Random(0)
    table = pa.table({"blob": [numbers.randbytes(1400) for _ in range(100)]})
    content = parquet_bytes(table, row_group_size=20, write_statistics=False)
    hub.repos["org/small"] = {"train.parquet": content}
    url = f"{hub.url}/datasets/org/small/resolve/main/train.parquet"
    cache = tmp_path / "cache" if source == "cached url" else None
    rows = rows_of(read("org/small" if source == "id" else url, shuffle=True, cache=cache))
    assert sorted(rows, key=str) == sorted(table.to_pylist(), key=str)
    assert hub.sent.total() <= 1.01 * len(content)


def test_an_announced_wait_is_no_retry_but_has_an_end(hub, folder, monkeypatch):
    stream, answer, waits = read("org/jsonl", retries=0), hub.answer, []
    replies = [(429, {"RateLimit": '"resolvers";r=0;t=30'}, b"")] * 20
    monkeypatch.setattr(hub, "answer", lambda *asked: replies.pop() if replies else answer(*asked))
    monkeypatch.setattr(http, "sleep", waits.append)
    assert (ids_of(stream), waits) == (ALL, [30] * 20)
    replies += [(429, {"Retry-After": "60"}, b"")] * 99
    with pytest.raises(ConnectionError, match="429"):
        list(stream)
    assert sum(waits[20:]) == 3600
