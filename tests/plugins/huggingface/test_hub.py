"""The real Hub client against a stand-in server."""

import logging
import os
import traceback

import datasets
import pyarrow as pa
import pytest

from tests.streams.data import ids_of, numbered, parquet_bytes, read, rows_of
from trainhooks import ConfigError, Hooks
from trainhooks.plugins.huggingface import HuggingFaceDatasource
from trainhooks.plugins.huggingface._io import http as _http

pytestmark = pytest.mark.slow

TOKEN = "hf_notARealTokenAtAll123"
SHARDS = {
    f"data/train-{at}.parquet": parquet_bytes(numbered(at * 50, at * 50 + 50), row_group_size=25)
    for at in range(3)
}
ALL = list(range(150))
CARD = b"""---
configs:
- config_name: small
  data_files:
  - {split: train, path: data/train-0.parquet}
  - {split: test, path: data/train-1.parquet}
- config_name: text
  data_files: data/train-2.parquet
dataset_info:
- config_name: text
  features:
  - {name: id, dtype: int32}
  - {name: x, list: float32}
  - {name: text, dtype: string}
---
"""


@pytest.fixture
def repo(hub):
    hub.repos["org/data"] = dict(SHARDS)
    return "org/data"


def listings(hub):
    return [path for _, path, _ in hub.requests if path.startswith("/api/")]


def test_a_hub_id(repo):
    stream = read(repo, batch_size=40)
    assert (ids_of(stream), len(stream)) == (ALL, 4)


def test_config_split_and_revision(hub, repo):
    hub.repos["org/data@v2"] = {**SHARDS, "README.md": CARD}
    assert ids_of(read(repo, revision="v2", config="small", split="test")) == ALL[50:100]
    (table,) = read(repo, revision="v2", config="text")
    assert table["id"].type == pa.int32()
    with pytest.raises(ConfigError, match=r"split=.*'train', 'test'"):
        read(repo, revision="v2", config="small")
    with pytest.raises(ValueError, match="small"):
        read(repo, revision="v2", config="large")
    with pytest.raises(FileNotFoundError, match="no such revision"):
        read(repo, revision="v3")


def test_urls(hub, repo):
    assert ids_of(read("hf://datasets/org/data/data/*-[12].parquet")) == ALL[50:]
    assert ids_of(read("hf://datasets/org/data@main/data")) == ALL
    assert ids_of(read("hf://datasets/org/data/data/train-0.parquet")) == ALL[:50]
    for hub.ranges in (True, False):
        assert ids_of(read(f"{hub.url}/datasets/org/data/resolve/main/data/train-1.parquet")) == ALL[50:100]


def test_a_dataset_object_is_read_in_parallel_from_its_own_files(hub, repo):
    hub.repos["org/data@refs/convert/parquet"] = {"default/train/0000.parquet": parquet_bytes(numbered(0, 1))}
    dataset = datasets.load_dataset(repo, split="train", streaming=True)
    hub.requests.clear()
    tasks = HuggingFaceDatasource(dataset.filter(lambda row: row["id"] % 2)).get_read_tasks(100)
    assert len(tasks) == 6
    assert [number for task in tasks for number in ids_of(task())] == ALL[1::2]
    assert listings(hub) == []


@pytest.mark.parametrize("as_object", [False, True])
def test_only_chosen_columns_are_fetched(hub, as_object):
    wide = pa.table({"id": range(200), "blob": [os.urandom(20_000) for _ in range(200)]})
    hub.repos["org/wide"] = {"train.parquet": parquet_bytes(wide, row_group_size=100)}
    if as_object:
        source = datasets.load_dataset("org/wide", split="train", streaming=True).select_columns("id")
    hub.sent.clear()
    assert ids_of(read(source) if as_object else read("org/wide", columns=["id"])) == list(range(200))
    assert hub.sent.total() < 200_000


@pytest.mark.parametrize("as_object", [False, True])
def test_small_row_groups_share_a_request(hub, as_object):
    hub.repos["org/fine"] = {"train.parquet": parquet_bytes(numbered(0, 150), row_group_size=5)}
    stream = read(
        datasets.load_dataset("org/fine", split="train", streaming=True) if as_object else "org/fine"
    )
    hub.requests.clear()
    assert ids_of(stream) == ALL
    assert len(hub.requests) == 1


def test_the_converted_copy_is_opt_in_and_must_be_whole(hub):
    hub.repos["org/csv"] = {"train.csv": b"id,code\n1,007\n"}
    hub.repos["org/csv@refs/convert/parquet"] = {
        "default/train/0000.parquet": parquet_bytes(numbered(5, 7)),
        "default/partial-test/0000.parquet": parquet_bytes(numbered(0, 1)),
    }
    assert rows_of(read("org/csv")) == [{"id": 1, "code": "007"}]
    assert ids_of(read("org/csv", converted=True, split="train")) == [5, 6]
    with pytest.raises(ConfigError, match="only part"):
        read("org/csv", converted=True, split="test")
    with pytest.raises(ConfigError, match="main branch"):
        read("org/csv", converted=True, revision="v1")


def test_other_formats_go_through_the_library(hub):
    hub.repos["org/text"] = {"train.txt": b"one\ntwo\n"}
    assert rows_of(read("org/text")) == [{"text": "one"}, {"text": "two"}]


@pytest.mark.parametrize("form", ["id", "object", "jsonl"])
def test_passing_faults_lose_and_repeat_nothing(hub, repo, form):
    if form == "jsonl":
        hub.repos[repo] = {"train.jsonl": b"".join(b'{"id": %d}\n' % number for number in ALL)}
    source = datasets.load_dataset(repo, split="train", streaming=True) if form == "object" else repo
    hub.failures, hub.cuts = [429, 500], 2
    stream = read(source)
    hub.failures, hub.cuts = [429, 502, 503], 3
    assert ids_of(stream) == ALL
    assert (hub.failures, hub.cuts) == ([], 0)


@pytest.mark.parametrize(
    ("fault", "cause"), [("failures", "HTTP 503"), ("outage", "disconnected"), ("cuts", "closed")]
)
def test_a_lasting_fault_ends_with_its_cause_and_file(hub, repo, fault, cause):
    stream = read("hf://datasets/org/data/data/train-1.parquet", retries=2)
    hub.requests.clear()
    setattr(hub, fault, {"failures": [503] * 99, "outage": True, "cuts": 99}[fault])
    with pytest.raises(ConnectionError, match=rf"train-1\.parquet after 3 attempts.*{cause}"):
        list(stream)
    assert len(hub.requests) <= 3


def test_waits_double_and_follow_the_server(hub, repo, monkeypatch):
    stream = read("hf://datasets/org/data/data/train-1.parquet")
    answer, waits = hub.answer, []
    replies = [(429, {"Retry-After": "7"}), (429, {"RateLimit": '"api";r=0;t=900'}), (500, {}), (500, {})]
    monkeypatch.setattr(hub, "answer", lambda *asked: (*replies.pop(0), b"") if replies else answer(*asked))
    monkeypatch.setattr(_http, "sleep", waits.append)
    assert ids_of(stream) == ALL[50:100]
    assert waits == [7, 60, 0.004, 0.008]


def test_an_unreachable_hub(hub, repo):
    hub.outage = True
    with pytest.raises(ConnectionError, match=r"org/data.*disconnected"):
        read(repo, retries=1)


def test_a_missing_repo_or_a_bad_token_is_not_retried(hub, repo):
    hub.token = TOKEN
    for name, token in [("org/none", TOKEN), (repo, "hf_wrong"), (repo, None)]:
        hub.requests.clear()
        with pytest.raises(PermissionError, match=rf"{name}.*does not exist, or the token"):
            read(name, token=token)
        assert len(hub.requests) == 1


def test_a_token_is_never_shown_or_saved(hub, repo, caplog):
    hub.token = TOKEN
    hooks = Hooks(["huggingface"])
    with caplog.at_level(logging.DEBUG, "trainhooks"):
        stream = hooks.read_dataset(repo, token=TOKEN, batch_size=50)
        hub.failures = [500]
        with hooks.loop() as loop:
            assert ids_of(loop.iterations(stream)) == ALL
        hub.token = "revoked"
        with pytest.raises(PermissionError, match=r"train-\d\.parquet") as refused:
            list(stream)
    with pytest.raises(ConfigError) as malformed:
        hooks.read_dataset(repo, token=TOKEN + "\n")
    errors = traceback.format_exception(refused.value) + traceback.format_exception(malformed.value)
    assert "trying again" in caplog.text
    assert TOKEN not in repr([caplog.text, errors, stream, hooks.state_dict()])


def test_a_signed_url_is_not_shown_and_other_hosts_get_no_token(hub, repo, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", "http://127.0.0.1:9")
    hub.token = TOKEN
    url = f"{hub.url}/datasets/org/data/resolve/main/data/train-0.parquet?signature=hush"
    with pytest.raises(PermissionError) as refused:
        read(url, token=TOKEN)
    assert "hush" not in "".join(traceback.format_exception(refused.value)[-1:])
    assert refused.value.__context__ is None


def test_a_resume_does_not_fetch_finished_files(hub):
    hub.repos["org/many"] = {
        f"train-{at:02}.parquet": parquet_bytes(numbered(at * 8, at * 8 + 8)) for at in range(64)
    }
    for shuffle in ({}, {"shuffle": True, "shuffle_window": 32}):
        for source in (
            "org/many",
            datasets.load_dataset("org/many", split="train", streaming=True).filter(bool),
        ):
            first, second = Hooks(["huggingface"]), Hooks(["huggingface"])
            with first.loop() as loop:
                for _ in loop.iterations(first.read_dataset(source, batch_size=8, **shuffle)):
                    if loop.run.iteration == 57:
                        second.load_state_dict(first.state_dict())
                        break
            stream = second.read_dataset(source, batch_size=8, **shuffle)
            hub.sent.clear()
            with second.loop() as loop:
                assert len(list(loop.iterations(stream))) == 6
            assert len(+hub.sent) <= (16 if shuffle else 6)
